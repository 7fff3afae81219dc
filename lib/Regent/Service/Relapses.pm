package Regent::Service::Relapses;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Reminds a replica of a source that it has forgotten in a power cut.

use Regent::Act::Gate;
use Regent::Decide::Relapse qw(has_failed_to_start relapsed_replicas);
use Regent::Decide::Topology 'followers';
use Regent::Observe::Account 'replication_password';
use Regent::Operation::Part::Replica;
use Regent::Util::Async qw(failure_of now);
use Regent::Util::Error 'error_text';

use Class::Tiny qw(cluster manager), { gate => sub ($self) { Regent::Act::Gate->new(cluster => $self->cluster) } };

use constant RETRY_SECONDS => 3;

# Resolves to how many it has put right.
async sub mend ($self, $snapshot, $primary) {
    my ($cluster, $count) = ($self->cluster, 0);
    return 0 if !$snapshot->{settings}{auto_rejoin} || $self->manager->operation;
    $cluster->memory->mark(behind => $_->{id}, {})
        for grep { has_failed_to_start($_) && !$_->{drained} } followers($snapshot, $primary->{id});
    for my $row (grep { !$_->{drained} } relapsed_replicas($snapshot, $primary)) {
        next if now < ($self->{retry_at}{ $row->{id} } // 0);
        $self->{retry_at}{ $row->{id} } = now + RETRY_SECONDS;
        my $error  = await failure_of($self->_point_again($snapshot, $row));
        my $result = $error ? error_text($error) . ". Run 'regent rejoin $row->{id}'" : 'it has been told again';
        $cluster->alert(
            "relapse $row->{id}" => "$row->{id} forgot in a restart that it follows $primary->{id}; $result");
        $count++;
    }
    return $count;
}

async sub _point_again ($self, $snapshot, $row) {
    my $saved   = $row->{remembered}{channel};
    my $replica = Regent::Operation::Part::Replica->new(gate => $self->gate, id => $row->{id}, saved => $saved);
    my %account =
        $row->{channel} ? () : (password => await replication_password($self->cluster, $snapshot, $saved->{source}));
    await $self->gate->clear_to_receive($row->{id}, $saved->{source});
    await $replica->server->stop_replication($row->{channel}) if $row->{channel};
    return await $replica->attach($saved->{source}, { source_has_all => 1 }, %account, $saved->%{'by_gtid'});
}

1;
