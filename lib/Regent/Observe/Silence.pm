package Regent::Observe::Silence;

use v5.26;
use warnings;
use experimental 'signatures';

# One spell in which the primary does not answer: for how long its host has been silent too, and how long it lasted.
#
# A server can stall and be well, but then its kernel goes on shaking hands, and the helper on answering. Both are
# asked, since a stalled server's full queue stops the handshakes, and a helper may be busy.

use List::Util qw(any max min);
use Regent::Util::Async 'now';

use Class::Tiny qw(node began), { heard_at => 0 };

# A lost handshake is repeated only after a second, so while host_timeout runs each look is short, and tries a new one.
use constant { LOOK_SECONDS => 0.1, SPARE_SECONDS => 0.3 };

sub note_question ($self, $answer) {
    return if $self->{asked_at};
    $self->{asked_at} = now;
    return $answer->on_done(sub (@) { $self->{answered_at} = now });
}

# At the end of each look. A sign of life may have come at any time during it.
sub note_look ($self, @probes) {
    my $has_answered = $self->node->answered_at > max $self->began, $self->heard_at;
    my $is_heard     = $has_answered || !$self->node->is_ready || any { _is_sign_of_life($_) } @probes;
    return $is_heard && $self->heard_at(now);
}

sub _is_sign_of_life ($probe) {
    return $probe->{answer} ne 'untested' && !$probe->{host_is_silent} && !$probe->{is_by_replica};
}

sub host_quiet_for ($self) { return now - max $self->began, $self->heard_at }

sub is_urgent ($self, $host_timeout) {
    return
           $host_timeout
        && $self->node->is_ready
        && !$self->heard_at
        && $self->host_quiet_for < $host_timeout + SPARE_SECONDS;
}

sub urgent_look ($self, $host_timeout) {
    return max LOOK_SECONDS / 2, min LOOK_SECONDS, $host_timeout - $self->host_quiet_for;
}

sub end ($self) { return $self->{ended_at} //= now }

# For a spell that has ended well: at most how long the server was silent, and its host.
sub lengths ($self) {
    my $end      = $self->{ended_at} // now;
    my $answered = min $end, $self->{answered_at} // ();
    my $was_late = $self->{asked_at} && $answered > $self->{asked_at} + LOOK_SECONDS;
    return (server => $end - $self->began, host => $was_late ? $answered - $self->began : 0);
}

1;
