package Regent::Util::Log::Syslog;

use v5.26;
use warnings;
use experimental 'signatures';

# The local syslog socket. Sys::Syslog would wait for a daemon that has stopped reading.

use parent 'Regent::Util::Log::Outlet';

use IO::Handle;
use Socket qw(AF_UNIX MSG_NOSIGNAL SOCK_DGRAM SOCK_STREAM pack_sockaddr_un);

use constant DAEMON_FACILITY => 3 << 3;

my %SEVERITY = (error => 3, warning => 4, info => 6, debug => 7);

sub name ($self) { return "the syslog socket $self->{path}" }

sub frame ($self, $level, $line) {
    my $time = substr scalar(localtime), 4, 15;
    return sprintf "<%d>%s regent[%d]: %s\n", DAEMON_FACILITY + $SEVERITY{$level}, $time, $$, $line;
}

# A daemon that has restarted has a new socket.
sub transmit ($self, $bytes) {
    my $sent = $self->{socket} && send $self->{socket}, $bytes, MSG_NOSIGNAL;
    return $sent if $sent || $self->{socket} && $!{EAGAIN};
    $self->{socket} = $self->_connect(SOCK_DGRAM) // ($!{EPROTOTYPE} ? $self->_connect(SOCK_STREAM) : undef);
    return $self->{socket} && send $self->{socket}, $bytes, MSG_NOSIGNAL;
}

sub _connect ($self, $type) {
    socket my $socket, AF_UNIX, $type, 0 or return;
    $socket->blocking(0);
    return connect($socket, pack_sockaddr_un($self->{path})) ? $socket : undef;
}

1;
