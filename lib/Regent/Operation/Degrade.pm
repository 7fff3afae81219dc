package Regent::Operation::Degrade;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# For `semisync_degrade`: lets a primary that has waited too long commit with the ackers that it has. The count that
# it should wait for is on record as owed. Like Regent::Operation::SemiSync, it takes no action lock.

use parent 'Regent::Operation';

use Regent::Decide::SemiSync qw(ackers_lacking is_stalled);
use Regent::Decide::Topology qw(is_up row_of voters);
use Regent::Operation::Part::Owed 'owe_semisync';
use Regent::Util::Error 'fail';

use constant PROBE_SECONDS => 0.25;

sub kind          ($self) { return 'degrade' }
sub steps         ($self) { return qw(lock lower) }
sub moves_primary ($self) { return 0 }

async sub step_lock ($self) {
    my $id       = $self->record->{primary};
    my $snapshot = await $self->bounded(10, $self->cluster->snapshot, 'the servers did not answer');
    my $primary  = $self->{primary} = row_of($snapshot, $id);
    $self->{lacking} =
        is_up($primary) && is_stalled($primary) && ackers_lacking($snapshot, $primary, $primary->{semisync});
    fail(refused => "$id no longer lacks an acker") if !$self->{lacking};

    my @away    = map { $_->{id} } grep { !is_up($_) } voters($snapshot, $id);
    my @answers = await Future->needs_all(map { $self->server($_)->probe(PROBE_SECONDS) } @away);
    my @stopped = @away[grep { $answers[$_]{answer} eq 'refused' } 0 .. $#away];
    await $self->gate->clear_to_lower($id, $snapshot, @stopped);
    return;
}

async sub step_lower ($self) {
    my $id      = $self->record->{primary};
    my $lowered = owe_semisync($self->cluster, $id, $self->{primary}{semisync}, $self->{lacking});
    $self->record->{owed} = $self->memory->data->{owed};
    await $self->memory->save;
    await $self->save;
    await $self->server($id)->set_semisync($lowered);
    return
          "$id waits for "
        . ($lowered->{enabled} ? $lowered->{acks} : 'none')
        . " of its replicas until they are back";
}

# That the count is owed does no harm, whether it was lowered or not.
sub undo ($self, $error) { return Future->done('undone') }

1;
