package Regent::Node::Feed;

use v5.26;
use warnings;
use experimental 'signatures';

# The feed: for one login, the helper plays the dead primary, so that the replica's own receiver
# and applier take in the missing transactions.

use IO::Select;
use Socket      qw(IPPROTO_TCP SOL_SOCKET SO_SNDTIMEO TCP_NODELAY);
use Time::HiRes qw(CLOCK_MONOTONIC clock_gettime);
use Regent::Node::Feed::Port;
use Regent::Node::Feed::Session;
use Regent::Node::Feed::Stream;
use Regent::Util::Error qw(error_text fail);

use constant { SEND_SECONDS => 50 };

sub new ($class) { return bless {}, $class }

sub feed_listen ($self, %source) {
    %$self = ();
    my $listener = Regent::Node::Feed::Port::listen_on($source{address});
    %$self = (source => \%source, listener => $listener);
    return { port => $listener->sockport };
}

# Gives `wanted` once the replica has logged in, and otherwise a `problem`; it can then be asked again.
sub feed_accept ($self, %args) {
    my $listener = $self->{listener} // fail(refused => 'no feed is listening');
    my $deadline = clock_gettime(CLOCK_MONOTONIC) + $args{seconds};
    my $problem  = 'it never connected';
    while ((my $seconds = $deadline - clock_gettime(CLOCK_MONOTONIC)) > 0) {
        IO::Select->new($listener)->can_read($seconds) or next;
        my $socket = $listener->accept // next;
        $socket->setsockopt(IPPROTO_TCP, TCP_NODELAY, 1);
        $socket->setsockopt(SOL_SOCKET, SO_SNDTIMEO, pack 'l! l!', SEND_SECONDS, 0);
        my $session = Regent::Node::Feed::Session->new($socket, $self->{source}->%*);
        if (my $wanted = eval { $session->negotiate }) {
            delete $self->{listener};
            $self->{session} = $session;
            $self->{stream}  = Regent::Node::Feed::Stream->new(
                $self->{source}->%{qw(server_id applied domains)},
                wanted   => $wanted,
                sequence => $session->sequence
            );
            return { wanted => $wanted };
        }
        $problem = error_text($@);
    }
    return { problem => $problem };
}

sub feed_write ($self, %args) {
    my $packets = $self->_stream->packets_for($args{payload});
    $self->{session}->transmit($packets);
    return {};
}

sub feed_restart ($self, %args) {
    my $packets = $self->_stream->packets_for_restart($self->{source}{restart_at}, pack 'H*', $args{format});
    $self->{session}->transmit($packets);
    return {};
}

sub feed_finish ($self, %args) {
    $self->_stream->finish($args{to});
    return { sent_to => $self->_stream->sent_to };
}

sub feed_close ($self) {
    %$self = ();
    return {};
}

sub _stream ($self) { return $self->{stream} // fail(refused => 'no replica is logged in to the feed') }

1;
