package Regent::Test::ProxySQL::Wire;

use v5.26;
use warnings;
use experimental 'signatures';

# A socket that carries the packets of MySQL's protocol.

use Future;
use IO::Async::Loop;
use IO::Async::Stream;
use Socket qw(IPPROTO_TCP TCP_NODELAY);

use Class::Tiny qw(socket is_closed);

sub BUILD ($self, $) {
    @$self{qw(packets sequence)} = ([], 0);
    $self->socket->blocking(0);
    $self->socket->setsockopt(IPPROTO_TCP, TCP_NODELAY, 1);
    $self->{stream} = IO::Async::Stream->new(
        handle    => $self->socket,
        autoflush => 1,
        on_read   => sub ($, $buffer, $) { $self->_take($buffer) },
        on_closed => sub (@) { $self->_closed },
    );
    return IO::Async::Loop->new->add($self->{stream});
}

sub receive ($self) {
    return Future->done(shift $self->{packets}->@*) if $self->{packets}->@*;
    return _lost()                                  if $self->is_closed;
    return $self->{reader} = Future->new;
}

sub send ($self, @packets) {
    return if $self->is_closed;
    return $self->{stream}
        ->write(join '', map { pack('V', length($_) | $self->{sequence}++ % 256 << 24) . $_ } @packets);
}

sub send_command ($self, $packet) {
    $self->{sequence} = 0;
    return $self->send($packet);
}

sub close ($self) { return $self->is_closed || $self->{stream}->close_now }

sub _take ($self, $buffer) {
    return 0 if length $$buffer < 4;
    my $header = unpack 'V', $$buffer;
    my $length = $header & 0xff_ffff;
    return 0 if length $$buffer < 4 + $length;
    my $packet = substr substr($$buffer, 0, 4 + $length, ''), 4;
    $self->{sequence} = ($header >> 24) + 1;
    my $reader = delete $self->{reader};
    $reader ? $reader->done($packet) : push $self->{packets}->@*, $packet;
    return 1;
}

sub _closed ($self) {
    $self->is_closed(1);
    delete $self->{stream};
    return _lost()->on_ready(delete $self->{reader} // return);
}

sub _lost () { return Future->fail("the connection is closed\n", 'lost') }

1;
