package Regent::Util::Log::Stderr;

use v5.26;
use warnings;
use experimental 'signatures';

# Standard error. Other processes share it, so it cannot simply be made non-blocking.

use parent 'Regent::Util::Log::Outlet';

use Errno 'EAGAIN';
use Fcntl qw(O_NOCTTY O_NONBLOCK O_WRONLY);
use IO::Select;
use POSIX 'PIPE_BUF';
use Socket 'MSG_DONTWAIT';

sub outlet ($class) { return $class->to('/proc/self/fd/2') }
sub name   ($self)  { return 'standard error' }

sub transmit ($self, $bytes) {
    return syswrite STDERR, $bytes if -f STDERR;
    local $SIG{PIPE} = 'IGNORE';
    return send STDERR, $bytes, MSG_DONTWAIT if -S STDERR;

    # Opened anew, a pipe or a terminal has flags of its own.
    my $own;
    return syswrite $own, $bytes if sysopen $own, $self->{path}, O_WRONLY | O_NONBLOCK | O_NOCTTY;

    # It belongs to another user. A pipe that has any room has this much.
    return syswrite STDERR, $bytes, PIPE_BUF if IO::Select->new(\*STDERR)->can_write(0);
    $! = EAGAIN;    ## no critic (RequireLocalizedPunctuationVars)
    return;
}

1;
