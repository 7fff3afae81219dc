package Regent::Operation::Part::Ackers;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Gives the winner of a failover or switch its semi-sync settings, and enough replicas to acknowledge its commits.

use parent 'Regent::Operation::Part';

use Regent::Util::Async 'poll';
use Regent::Util::Error 'fail';

use constant PATIENCE => 5;

sub are_wanted ($self) {
    my $record = $self->record;
    return 0 if !($record->{wanted_semisync} // {})->{enabled} || !$self->policy->{moves_semisync};
    return 1 if $record->{semisyncs}{ $record->{winner} }{available};
    $self->note("$record->{winner} lacks the semi-sync source plugin, so it replicates asynchronously");
    return 0;
}

sub start_moves ($self) {
    my ($record, $replicas) = ($self->record, $self->operation->replicas);
    my @ackers  = grep { ($record->{semisyncs}{$_} // {})->{acknowledges} } $replicas->others;
    my @healthy = grep { !$record->{channels}{$_}{applier_error} && !$replicas->obstacle_of($_) } @ackers;
    return map { $replicas->move($_) } @healthy;
}

# Resolves to the number that are attached. With too few the count is lowered, since a primary that can commit
# nothing is no primary; an operation that can still be undone fails instead.
async sub attach ($self, $seconds, @moves) {
    my ($record, $operation) = ($self->record, $self->operation);
    my $wanted  = $record->{wanted_semisync};
    my $clients = await $self->_await_clients($seconds, @moves);
    return $clients if $clients >= $wanted->{acks};

    fail(timeout => "$clients of the $wanted->{acks} semi-sync replicas attached in time") if $operation->can_be_undone;
    $record->{owed} = $wanted;
    await $operation->save;
    await $self->winner->set_semisync($clients ? { %$wanted, acks => $clients } : { enabled => 0 });
    $self->note("$record->{winner} has $clients of the $wanted->{acks} semi-sync replicas that it should wait for,"
            . " so it waits for $clients; a running monitor restores the setting when enough are attached");
    return $clients;
}

async sub _await_clients ($self, $seconds, @moves) {
    my ($winner, $needed) = ($self->winner, $self->record->{wanted_semisync}{acks});
    my $clients     = 0;
    my $has_settled = async sub {
        my $moved   = grep { $_->is_done } @moves;
        my $pending = grep { !$_->is_ready } @moves;
        return 1 if !$moved          && !$pending;
        return 0 if $moved < $needed && $pending;
        $clients = await $winner->semisync_clients;
        return $clients >= $needed || $clients >= $moved && !$pending;
    };
    await $self->operation->bounded($seconds + 1, poll($seconds, $has_settled), $winner->id . ' did not answer');
    return $clients >= $needed ? $clients : await $winner->semisync_clients;
}

1;
