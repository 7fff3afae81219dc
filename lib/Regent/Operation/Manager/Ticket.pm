package Regent::Operation::Manager::Ticket;

use v5.26;
use warnings;
use experimental 'signatures';

# Ties a command to the operation that it asked for, so that its Ctrl-C reaches that one and no other.

use Future;
use Regent::Util::Error;

# `withdrawal` fails when the request is cancelled before its operation has started.
use Class::Tiny qw(operation), { withdrawal => sub { Future->new } };

# Returns what to tell the operator.
sub cancel ($self, $why) {
    my $operation = $self->operation;
    return 'too late to cancel: the change has been made' if $self->{is_committed};
    if (!$operation) {
        my $error = Regent::Util::Error->new(cancelled => "$why before it had started; nothing was changed");
        $self->withdrawal->fail($error) if !$self->withdrawal->is_ready;
        return 'cancelling the request';
    }
    my $kind = $operation->kind;
    return "too late to cancel: the $kind can no longer be undone, and goes on"
        if $operation->record->{outcome} || !$operation->can_be_undone;
    $operation->cancel($why);
    return "cancelling the $kind";
}

# For a change that is made at once, without an operation.
sub commit ($self) {
    $self->check;
    return $self->{is_committed} = 1;
}

sub check ($self) {
    die $self->withdrawal->failure if $self->withdrawal->is_ready;
    return;
}

1;
