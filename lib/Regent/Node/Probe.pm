package Regent::Node::Probe;

use v5.26;
use warnings;
use experimental 'signatures';

# Asks whether a database server answers at an address, without an account. It never blocks, so the manager
# drives it from its event loop and a witness from select().
#
# The answers: alive (any protocol reply), refused, silent, or untested (the question could not be put). With silent
# comes `host_is_silent`, if not even the kernel there has answered.

use Errno qw(ECONNREFUSED ECONNRESET EHOSTDOWN EHOSTUNREACH EINPROGRESS ENETUNREACH ETIMEDOUT);
use IO::Handle;
use IO::Select;
use Socket qw(SOCK_STREAM getaddrinfo);

my %NO_ROUTE = map { $_ => 1 } EHOSTDOWN, EHOSTUNREACH, ENETUNREACH, ETIMEDOUT;

sub new ($class, $host, $port) {
    my $self = bless {}, $class;
    my ($error, $address) = getaddrinfo($host, $port, { socktype => SOCK_STREAM });
    return $self->_conclude(untested => "cannot resolve $host: $error") if $error;
    socket $self->{socket}, $address->{family}, SOCK_STREAM, 0 or return $self->_conclude(untested => "$!");
    $self->{socket}->blocking(0);
    return $self if connect($self->{socket}, $address->{addr}) || $! == EINPROGRESS;
    return $self->_failed($! + 0);
}

# Wait for this to become readable, unless it is undefined, and then ask for the result.
sub handle ($self) { return $self->{result} ? undef : $self->{socket} }

sub result ($self) {
    $self->_read_greeting if !$self->{result};
    return $self->{result};
}

sub ask ($class, %args) {
    my $self = $class->new(@args{qw(host port)});
    IO::Select->new($self->handle)->can_read($args{seconds}) if $self->handle;
    return $self->result;
}

sub _read_greeting ($self) {
    my $socket = $self->{socket};
    my $length = sysread $socket, my $greeting, 1024;
    return $self->_conclude_silence                                 if !defined $length && $!{EAGAIN};
    return $self->_failed($! + 0)                                   if !defined $length;
    return $self->_conclude(refused => 'closed without a greeting') if !$length;

    # A connection that ends before its login counts towards max_connect_errors; a failed login does not.
    my $flags = 0x1 | 0x200 | 0x8000 | 0x80000;
    my $login = pack 'V V C x23 Z* C Z*', $flags, 2**24, 33, 'regent_probe', 0, _plugin($greeting);
    local $SIG{PIPE} = 'IGNORE';
    syswrite $socket, pack('V', length($login) | 1 << 24) . $login if substr($greeting, 4, 1) eq "\x0a";
    return $self->_conclude(alive => 'it sent a greeting');
}

sub _conclude_silence ($self) {
    return $self->_conclude(silent => 'no greeting in time') if getpeername $self->{socket};
    return $self->_conclude(silent => 'no handshake in time', host_is_silent => 1);
}

sub _plugin ($greeting) { return $greeting =~ /(\w+_password)\0?\z/ ? $1 : 'mysql_native_password' }

sub _failed ($self, $errno) {
    my $answer = $errno == ECONNREFUSED || $errno == ECONNRESET ? 'refused' : $NO_ROUTE{$errno} ? 'silent' : 'untested';
    local $! = $errno;
    return $self->_conclude($answer => "$!", $answer eq 'silent' ? (host_is_silent => 1) : ());
}

sub _conclude ($self, $answer, $detail, %more) {
    $self->{result} = { answer => $answer, detail => $detail, %more };
    return $self;
}

1;
