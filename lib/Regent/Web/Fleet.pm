package Regent::Web::Fleet;

use v5.26;
use warnings;
use experimental 'signatures';

# The web process's view of the clusters: it asks their watchers, and never a database.

use Mojo::IOLoop;
use Mojo::Promise;
use Regent::Decide::Status qw(trouble_first trouble_of unknown_status);
use Regent::Service::Control;
use Regent::Util::Json qw(from_json to_json);

use Class::Tiny { clusters => sub { {} } };

use constant ANSWER_SECONDS => 3;

sub knows ($self, $name) { return $self->clusters->{$name} }

# Rejects with [kind, text].
sub ask ($self, $name, $request, $seconds = ANSWER_SECONDS) {
    my $cluster = $self->clusters->{$name};
    my $socket =
        $cluster->{directory} && Regent::Service::Control::socket_in($cluster->{directory}, 'Peer', Timeout => 0.05)
        or return Mojo::Promise->reject([unreachable => $cluster->{error} // 'its watcher is not running']);
    $socket->blocking(0);
    my ($promise, $buffer, $stream) = (Mojo::Promise->new, '', Mojo::IOLoop::Stream->new($socket));
    Mojo::IOLoop->stream($stream);
    $stream->timeout($seconds);
    $stream->on(error => sub (@) { });
    $stream->on(read  => sub ($, $bytes) { $buffer .= $bytes });
    $stream->on(
        close => sub (@) {
            my $answer = eval { from_json($buffer) } // { error => [unreachable => 'its watcher does not answer'] };
            $answer->{result} ? $promise->resolve($answer->{result}) : $promise->reject($answer->{error});
        }
    );
    $stream->write(to_json($request) . "\n");
    return $promise;
}

sub status ($self, $name) {
    return $self->ask($name, { action => 'status', recent => 1 })->catch(sub ($error) {
        unknown_status($name, 'not running', $error->[1]);
    })->then(sub ($status) {
        +{ %$status, trouble => scalar trouble_of($status) };
    });
}

# Requests that come together share one round of questions.
sub statuses ($self) {
    my @names = keys $self->clusters->%* or return Mojo::Promise->resolve([]);
    return $self->{round} //= Mojo::Promise->all(map { $self->status($_) } @names)->then(sub (@all) {
        delete $self->{round};
        [trouble_first(map { $_->[0] } @all)];
    });
}

1;
