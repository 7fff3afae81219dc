package Regent::Route::Proxy;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# One proxy that Regent steers. An arrangement says how it should be, and leaves alone whatever it does not name:
#   writer    the id of the server that gets the writes
#   held      1: clients wait in the proxy; 0: they no longer do
#   readers   { id => whether it gets reads }
#   gone      a failed primary, whose sessions are ended
#
# A subclass gives `kind`; `look`, which resolves to the proxy's state; `fault_in`, which says in words if that state
# sends writes astray; `changes`, the commands that would make it as arranged; `apply`; and `sessions_on`.

use Errno               qw(ECONNREFUSED ENOENT);
use Regent::Util::Async qw(background failure_of loop now within);
use Regent::Util::Error qw(error_code error_kind error_text fail);

# From the last contact: `problem` is { state => wrong, down or failing, text }, and `caveat` a drawback of its hold.
use Class::Tiny qw(cluster address problem caveat);

# Another cluster's manager, or the proxy's own monitor, may edit it at the same moment.
use constant { ANSWER_SECONDS => 2, ATTEMPTS => 4, OWED_SECONDS => 10 };

sub name    ($self)        { return $self->kind . ' at ' . $self->address }
sub setting ($self, $name) { return $self->cluster->config->get($name) }
sub is_busy ($self)        { return $self->{work} && !$self->{work}->is_ready }

sub is_answering ($self) { return !$self->problem || $self->problem->{state} eq 'wrong' }

sub when_idle ($self) { return $self->is_busy ? $self->{work}->without_cancel : Future->done }

# Nothing waits for a proxy here, so one that hangs delays neither the operation nor the other routes.
sub publish ($self, $change) {
    my ($from, $to) = map { $change->{$_}{id} } qw(from to);
    my $has_failed = $change->{kind} eq 'failover' && $from ne $to;
    $self->arrange({ writer => $to, held => 0, $has_failed ? (gone => $from, readers => { $from => 0 }) : () });
    return Future->done;
}

# Arrangements are put in place in order, and those that have had to wait, as one.
sub arrange ($self, $arrangement) {
    $self->{waiting} = _merged($self->{waiting} // {}, $arrangement);
    $self->{work}    = background($self->_work_off) if !$self->is_busy;
    return $self->when_idle;
}

sub _merged ($earlier, $later) {
    my %readers = map { ($_->{readers} // {})->%* } $earlier, $later;
    return { %$earlier, %$later, readers => \%readers };
}

# Changes nothing. Resolves to whether there is anything to change.
async sub differs_from ($self, $arrangement) {
    my $before = $self->{work};
    my $state  = eval { await $self->in_time($self->look) };
    my $error  = $@;
    return 0 if $self->is_busy || ($self->{work} // 0) != ($before // 0);
    if (!$state) {
        $self->_note_failure($error);
        return 0;
    }
    $self->_note_state($state, $arrangement);
    return scalar(my @changes = $self->changes($state, $arrangement));
}

sub in_time ($self, $work) { return within(ANSWER_SECONDS, $work, 'no answer') }

# One that has just failed is part of the next: else the end of a hold could let clients through to the old primary.
async sub _work_off ($self) {
    while (my $arrangement = delete $self->{waiting}) {
        my $failed = delete $self->{failed};
        $arrangement = _merged($failed->{arrangement}, $arrangement) if $failed && now < $failed->{at} + OWED_SECONDS;
        my $error = (await failure_of($self->_put_in_place($arrangement))) // next;
        $self->_note_failure($error);
        $self->{failed} = { arrangement => $arrangement, at => now };
    }
    return;
}

async sub _put_in_place ($self, $arrangement) {
    for my $attempt (0 .. ATTEMPTS) {
        my $state   = await $self->in_time($self->look);
        my @changes = $self->changes($state, $arrangement);
        return $self->_note_state($state, $arrangement) if !@changes;
        await $self->apply($arrangement, @changes)      if $attempt < ATTEMPTS;
    }
    return fail(refused => 'something else keeps changing it back');
}

sub _note_state ($self, $state, $arrangement) {
    my $fault = $self->fault_in($state, $arrangement);
    return $self->problem($fault ? { state => 'wrong', text => $self->name . " $fault" } : undef);
}

# One that refuses connections serves nobody. One that fails in another way may be sending clients anywhere.
sub _note_failure ($self, $error) {
    $self->hang_up;
    my $is_down = error_kind($error) eq 'unreachable' && error_code($error) eq 'refused';
    return $self->problem({
        state => $is_down ? 'down' : 'failing',
        text  => $self->name . ($is_down ? ' is down: ' : ' cannot be steered: ') . error_text($error)
    });
}

sub hang_up ($self) { return }

# Resolves to a connected socket.
sub dial ($self) {
    my ($host, $port) = $self->address =~ /\A\[?([^\/].*?)\]?:(\d+)\z/a;
    my %peer =
        $host
        ? (host => $host, service => $port, socktype => 'stream')
        : (addr => { family => 'unix', socktype => 'stream', path => $self->address });
    my $explain = sub ($message, $call = '', @details) {
        my $errno = $call eq 'connect' ? 0 + $details[-1] : 0;
        return Future->fail(Regent::Util::Error->new(
            unreachable => error_text($message),
            code        => $errno == ECONNREFUSED || $errno == ENOENT ? 'refused' : 0
        ));
    };
    return loop->connect(%peer)->else($explain);
}

1;
