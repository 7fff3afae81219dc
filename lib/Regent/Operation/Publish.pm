package Regent::Operation::Publish;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Tells the routes of a primary that takes writes, where an earlier operation failed to, or died first. It is an
# operation so that a failover ends its hook before running its own. It keeps no journal: the memory says that it is due.

use parent 'Regent::Operation';

sub kind          ($self) { return 'publish' }
sub steps         ($self) { return 'publish' }
sub moves_primary ($self) { return 0 }

# Hooks know of a new primary only as the end of a failover.
sub change ($cluster, $from, $to) {
    my $former = $cluster->server($from) // $cluster->server($to);
    return {
        kind         => 'failover',
        from         => $former->config,
        to           => $cluster->server($to)->config,
        number       => $cluster->number,
        host_answers => $cluster->node($former->id)->is_ready,
    };
}

async sub step_publish ($self) {
    my ($id, $memory) = ($self->record->{primary}, $self->memory);
    my $change = change($self->cluster, $memory->data->{unpublished}{from}, $id);
    await $self->gate->remove_address($change) if $change->{host_answers} && $change->{from}{id} ne $id;
    await $self->gate->publish({ %$change, abort => $self->abort });
    $memory->set(unpublished => undef);
    return "the address of $id is published";
}

1;
