package Regent::Util::Loop;

use v5.26;
use warnings;
use experimental 'signatures';

# IO::Async's loop, on a clock that nobody can set. The stock timers run on the wall clock: a step forward fires
# every deadline at once, and a step back holds them all up.

use parent 'IO::Async::Loop::Poll';

use IO::Poll qw(POLLERR POLLNVAL);
use Regent::Util::Loop::Timers;

sub new ($class) {
    my $self = $class->SUPER::new;
    $self->{timequeue} = Regent::Util::Loop::Timers->new;
    return $self;
}

sub time ($self) { return Regent::Util::Loop::Timers::clock() }

# To cancel it is to signal the child, and the stock loop dies if that one has just ended.
sub run_process ($self, %process) {
    my $running   = $self->SUPER::run_process(%process);
    my $end_child = sub (@) {
        return eval { $running->cancel };
    };
    return $running->without_cancel->on_cancel($end_child);
}

# A library may close a descriptor that is being watched. The stock loop tells nobody, and so spins for ever.
sub post_poll ($self) {
    $_ |= POLLERR for grep { $_ & POLLNVAL } values $self->{pollevents}->%*;
    return $self->SUPER::post_poll;
}

1;
