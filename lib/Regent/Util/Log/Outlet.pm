package Regent::Util::Log::Outlet;

use v5.26;
use warnings;
use experimental 'signatures';

# Where log lines go, without ever waiting for whoever reads them. A line that is not taken at once joins a queue;
# when that is full its oldest lines are dropped, and a line in their place says how many.
#
# A subclass gives `name`, and `transmit($bytes)`, which returns what syswrite would.

use List::Util 'any';
use Regent::Util::Async 'loop';
use Regent::Util::Loop::Timers;
use Time::HiRes ();

use constant { QUEUE_BYTES => 1024 * 1024, PATIENCE_SECONDS => 2, RETRY_SECONDS => 0.01, SLOW_RETRY_SECONDS => 0.25 };

# One for each destination, so that lines stay in order across a reload.
my %OUTLETS;

# $fallback is the outlet for the lines that this one refuses, as a full disk does.
sub to ($class, $path, $fallback = undef) {
    return $OUTLETS{"$class $path"} //= bless { path => $path, fallback => $fallback, pid => 0 }, $class;
}

sub frame ($self, $level, $line) { return "$line\n" }

# $notice words a warning of the outlet's own as its log would.
sub put ($self, $level, $line, $notice) {
    $self->_forget_parent;
    $self->{notice} = $notice;
    push $self->{queue}->@*, [$level, $line];
    $self->{bytes} += length $line;
    $self->flush;
    $self->_drop_oldest while $self->{bytes} > QUEUE_BYTES;
    return;
}

# Returns whether nothing is left waiting.
sub flush ($self) {
    $self->_forget_parent;
    while (my $entry = $self->{sending} //= $self->_next) {
        my $sent = $self->transmit($entry->{unsent});
        return $self->_try_later if !$sent && ($!{EAGAIN} || $!{EINTR});
        $self->{refusal} = $sent ? undef : "$!";
        delete $self->{blocked_since};
        substr $entry->{unsent}, 0, $sent, '' if $sent;
        next if $sent && length $entry->{unsent};
        delete $self->{sending};
        $self->{fallback}->put($entry->@{qw(level line)}, $self->{notice}) if !$sent && $self->{fallback};
    }
    return 1;
}

sub dropped ($self) { return $self->{dropped} // 0 }

sub trouble ($self) {
    return $self->name . " cannot be written ($self->{refusal}), so the log goes to standard error"
        if $self->{refusal} && $self->{fallback};
    return if !$self->_is_stuck;
    return $self->name
        . ' takes no lines, so the log is held back, and its oldest lines are dropped. Check what reads it';
}

# For a process that has no event loop to do it.
sub flush_all () {
    $_->flush for values %OUTLETS;
    return;
}

# Before the process ends: waits for a slow reader, but not for one that has stopped.
sub drain_all () {
    Time::HiRes::sleep(RETRY_SECONDS) while any { !$_->flush && !$_->_is_stuck } values %OUTLETS;
    return;
}

END { drain_all() }

sub _clock () { return Regent::Util::Loop::Timers::clock() }

sub _is_stuck ($self) { return $self->{blocked_since} && _clock() > $self->{blocked_since} + PATIENCE_SECONDS }

# After a fork, the waiting lines are the parent's to write.
sub _forget_parent ($self) {
    return if $self->{pid} == $$;
    %$self = ($self->%{qw(path fallback)}, pid => $$, queue => [], bytes => 0);
    return;
}

sub _next ($self) {
    my $untold = delete $self->{untold};
    my ($level, $line) =
        $untold
        ? (warning => $self->{notice}->("$untold log lines were dropped here, because the log was not being read"))
        : (shift $self->{queue}->@* // return)->@*;
    $self->{bytes} -= length $line if !$untold;

    my $bytes = $self->frame($level, $line);
    utf8::encode($bytes) if !utf8::downgrade($bytes, 1);
    return { level => $level, line => $line, unsent => $bytes };
}

sub _drop_oldest ($self) {
    my (undef, $line) = (shift $self->{queue}->@*)->@*;
    $self->{bytes} -= length $line;
    $self->{$_}++ for qw(untold dropped);
    return;
}

# The supervisor must not get a loop, which its children would inherit.
sub _try_later ($self) {
    $self->{blocked_since} //= _clock();
    return 0 if !$IO::Async::Loop::ONE_TRUE_LOOP;
    $self->{timer} //= loop->watch_time(
        after => $self->_is_stuck ? SLOW_RETRY_SECONDS : RETRY_SECONDS,
        code  => sub (@) { delete $self->{timer}; $self->flush }
    );
    return 0;
}

1;
