package Regent::Util::Async;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

use Exporter 'import';
use Future;
use List::Util 'min';
use Regent::Util::Error;
use Regent::Util::Loop;
use Regent::Util::Loop::Timers;
use Time::HiRes ();

our @EXPORT_OK = qw(loop now wall_time delay within value_within failure_of settle_all poll readable background);

# The simulation puts a modelled clock here: an object with now, wall_time and delay.
our $CLOCK;

sub loop : prototype() { return $IO::Async::Loop::ONE_TRUE_LOOP //= Regent::Util::Loop->new }

sub now : prototype()       { return $CLOCK ? $CLOCK->now       : Regent::Util::Loop::Timers::clock() }
sub wall_time : prototype() { return $CLOCK ? $CLOCK->wall_time : Time::HiRes::time() }

sub delay ($seconds) {
    $seconds = 0 if $seconds < 0;
    return $CLOCK ? $CLOCK->delay($seconds) : loop->delay_future(after => $seconds);
}

sub background ($work) { return $work->retain }

sub within ($seconds, $work, $what) {
    return $work if $work->is_ready;
    my $timer  = delay($seconds);
    my $result = $timer->new;
    $timer->on_done(
        sub (@) { $result->fail(Regent::Util::Error->new(timeout => sprintf '%s within %.3g s', $what, $seconds)) });
    background($work)->on_ready(sub ($ready) {
        return if $result->is_ready;
        $timer->cancel;
        $ready->on_ready($result);
    });
    return $result;
}

sub value_within ($seconds, $work) { return background(within($seconds, $work, 'no answer')->else_done(undef)) }

sub failure_of ($work) {
    return $work->followed_by(sub ($ready) {
        Future->done(scalar $ready->failure);
    });
}

async sub settle_all (@work) {
    await Future->wait_all(@work);
    return map { scalar $_->failure } @work;
}

async sub poll ($seconds, $check) {
    my ($started, $value) = (now);
    until ($value = await $check->()) {
        my $waited = now - $started;
        last if $waited >= $seconds;
        await delay(min 0.1, 0.001 + $waited / 10);
    }
    return $value;
}

sub readable ($handle, $wait_again = undef) {
    my $ready = loop->new_future;
    loop->watch_io(handle => $handle, on_read_ready => sub (@) { $ready->done if !($wait_again && $wait_again->()) });
    return $ready->on_ready(sub (@) { loop->unwatch_io(handle => $handle, on_read_ready => 1) });
}

1;

__END__

=head1 NAME

Regent::Util::Async - the concurrency model

=head1 DESCRIPTION

A manager is one process with one event loop. Whatever waits returns a L<Future>, so a server that hangs holds up
only the code that awaits it. Work is never cancelled: a statement that was sent will run, and pretending otherwise
would hide it.

=over

=item C<now>, C<wall_time>

Deadlines use C<now>, which never steps and which counts a suspend of the machine. C<wall_time> is for people.

=item C<within($seconds, $work, $what)>

Stops waiting after C<$seconds>, with a C<timeout> error. The work goes on.

=item C<value_within($seconds, $work)>

The result, or undef if the work fails or is late.

=item C<failure_of($work)>, C<settle_all(@work)>

The error of one piece of work, or of each; undef for a success.

=item C<poll($seconds, $check)>

Repeats an asynchronous check until it is true, every millisecond at first. False at the deadline.

=item C<readable($handle, $wait_again)>

Waits for input, and again for as long as the optional callback, which takes it, returns true.

=item C<background($work)>

Keeps work alive that nobody awaits.

=back

=cut
