package Regent::Operation::Part::Reconnection;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Makes a replica connect anew. It would otherwise wait a minute, by default, before it tries again, and it becomes
# an acker only when it connects. The mark has the next manager start a receiver that this one has stopped.

use Exporter 'import';

our @EXPORT_OK = qw(reconnect);

async sub reconnect ($gate, $row) {
    my ($id, $channel) = @$row{qw(id channel)};
    my $memory = $gate->cluster->memory;
    await $gate->clear_to_receive($id, $channel->{source});
    $memory->mark(witnessing => $id, 1);
    await $memory->save;
    await $gate->cluster->server($id)->stop_receiver($channel);
    await $gate->start_receiver($id, $channel, $channel->{source});
    return $memory->mark(witnessing => $id, undef);
}

1;
