package Regent::Service::Control;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# The socket over which commands hand their requests to a running monitor. It lies in the cluster's private
# directory, which is all the protection it needs. A request is a line of JSON; the answer is lines of
# { log }, then one { result } or { error }. A further line from the command cancels that command's request,
# and is answered with a { log } that says whether it could.

use IO::Async::Listener;
use IO::Async::Stream;
use IO::Socket::UNIX;
use Regent::Operation::Manager::Ticket;
use Regent::Util::Async qw(background delay loop);
use Regent::Util::Error qw(error_kind error_text fail);
use Regent::Util::Json  qw(from_json to_json);

use constant { LONGEST_REQUEST => 65_536, CANCEL_SECONDS => 5 };

# A socket's address is limited to about 100 bytes, so the directory is named by an open descriptor.
sub socket_in ($directory, $role, %options) {
    opendir my $handle, $directory or return;
    return IO::Socket::UNIX->new($role => '/proc/self/fd/' . fileno($handle) . '/control.sock', %options);
}

# $watcher gives the current watcher, which a reload replaces.
sub serve ($class, $directory, $watcher) {
    unlink "$directory/control.sock";
    my $socket = socket_in($directory, 'Local', Listen => 128)
        // fail(usage => "cannot create a socket in $directory: $!");
    my $self = bless { path => "$directory/control.sock", watcher => $watcher }, $class;
    $self->{listener} =
        IO::Async::Listener->new(handle => $socket, on_stream => sub ($, $stream) { $self->_accept($stream) });
    loop->add($self->{listener});
    return $self;
}

sub stop ($self) {
    unlink $self->{path};
    return $self->{listener}->close;
}

sub _accept ($self, $connection) {
    my $answering;
    my $ticket = Regent::Operation::Manager::Ticket->new;
    $connection->configure(
        close_on_read_eof => 1,
        autoflush         => 1,
        on_read           => sub ($stream, $buffer, @) {
            my $watcher = $self->{watcher}->();
            $stream->close_now if length $$buffer > LONGEST_REQUEST;
            $$buffer =~ s/\A(.*)\n// or return 0;
            if    (!$answering) { $answering = background(_answer($watcher, $stream, "$1", $ticket)) }
            elsif (!$answering->is_ready) {
                _send($stream, log => [warning => $ticket->cancel('interrupted by the operator')]);
            }
            return 1;
        }
    );
    return loop->add($connection);
}

sub _send ($stream, %message) { return $stream->write_handle && $stream->write(to_json(\%message) . "\n") }

async sub _answer ($watcher, $stream, $line, $ticket) {
    my $listener = sub { _send($stream, log => [@_]) };
    my $log      = $watcher->cluster->log;
    my $request  = eval { from_json($line) };
    $log->add_listener($listener) if ref $request eq 'HASH' && $request->{follow};
    my $result = eval { await $watcher->desk->handle($request, $ticket) };
    _send($stream, $result ? (result => $result) : (error => [error_kind($@), error_text($@)]));
    $log->remove_listener($listener);
    return $stream->write_handle && $stream->close_when_empty;
}

# The command's side. Returns nothing if no monitor is listening.
sub reach ($class, $directory) {
    my $socket = socket_in($directory, 'Peer', Timeout => 1) // return;
    return bless { socket => $socket }, $class;
}

sub ask ($self, $request, $on_log = undef) {
    my $answer = $self->{answer} = loop->new_future;
    my $take   = sub ($, $buffer, $at_end) {
        while ($$buffer =~ s/\A(.*)\n//) {
            my $message = from_json($1);
            $self->{messages}++;
            next if $answer->is_ready;
            if    ($message->{log})    { $on_log->($message->{log}->@*) }
            elsif ($message->{result}) { $answer->done($message->{result}) }
            else                       { $answer->fail(Regent::Util::Error->new($message->{error}->@*)) }
        }
        return 0;
    };
    my $ended = sub (@) {
        $answer->fail(
            Regent::Util::Error->new(failed => q{the monitor ended before it answered; look at 'regent status'}))
            if !$answer->is_ready;
    };
    loop->add($self->{stream} =
            IO::Async::Stream->new(handle => $self->{socket}, on_read => $take, on_closed => $ended));
    $self->{stream}->write(to_json({ %$request, follow => $on_log ? 1 : 0 }) . "\n");
    return $answer;
}

# A monitor that hangs must not keep the operator's terminal.
sub cancel ($self, @) {
    my ($answer, $heard) = ($self->{answer}, $self->{messages} // 0);
    return if $answer->is_ready;
    $self->{stream}->write("cancel\n");
    my $give_up = sub (@) {
        return if $answer->is_ready || ($self->{messages} // 0) > $heard;
        my $text = q{the monitor does not answer, so the request may not be cancelled; look at 'regent status'};
        $answer->fail(Regent::Util::Error->new(failed => $text));
    };
    background(delay(CANCEL_SECONDS)->on_done($give_up));
    return;
}

1;
