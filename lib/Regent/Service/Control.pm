package Regent::Service::Control;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# The socket over which commands hand their requests to a running monitor. It lies in the cluster's private
# directory, which is all the protection it needs. A request is a line of JSON; the answer is lines of
# { log }, then one { result } or { error }. A further line from the command cancels the operation.

use IO::Async::Listener;
use IO::Async::Stream;
use IO::Socket::UNIX;
use Regent::Util::Async qw(background loop);
use Regent::Util::Error qw(error_kind error_text fail);
use Regent::Util::Json  qw(from_json to_json);

use constant LONGEST_REQUEST => 65_536;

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
    $connection->configure(
        close_on_read_eof => 1,
        autoflush         => 1,
        on_read           => sub ($stream, $buffer, @) {
            my $watcher = $self->{watcher}->();
            $stream->close_now if length $$buffer > LONGEST_REQUEST;
            $$buffer =~ s/\A(.*)\n// or return 0;
            if    (!$answering)           { $answering = background(_answer($watcher, $stream, "$1")) }
            elsif (!$answering->is_ready) { $watcher->manager->cancel('interrupted by the operator') }
            return 1;
        }
    );
    return loop->add($connection);
}

async sub _answer ($watcher, $stream, $line) {
    my $send     = sub { $stream->write(to_json({@_}) . "\n") if $stream->write_handle };
    my $listener = sub { $send->(log => [@_]) };
    my $log      = $watcher->cluster->log;
    my $request  = eval { from_json($line) };
    $log->add_listener($listener) if ref $request eq 'HASH' && $request->{follow};
    my $result = eval { await $watcher->desk->handle($request) };
    $result ? $send->(result => $result) : $send->(error => [error_kind($@), error_text($@)]);
    $log->remove_listener($listener);
    return $stream->write_handle && $stream->close_when_empty;
}

# The command's side. Returns nothing if no monitor is listening.
sub reach ($class, $directory) {
    my $socket = socket_in($directory, 'Peer', Timeout => 1) // return;
    return bless { socket => $socket }, $class;
}

sub ask ($self, $request, $on_log = undef) {
    my $answer = loop->new_future;
    my $take   = sub ($, $buffer, $at_end) {
        while ($$buffer =~ s/\A(.*)\n//) {
            my $message = from_json($1);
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

sub cancel ($self, @) { return $self->{stream}->write("cancel\n") }

1;
