package Regent::Web::Fleet;

use v5.26;
use warnings;
use experimental 'signatures';

# The web process's view of the clusters: it asks their watchers, and never a database. The history it reads itself.

use List::Util 'max';
use Mojo::IOLoop;
use Mojo::Promise;
use Regent::Decide::Status 'unknown_status';
use Regent::Decide::Summary 'trouble_first';
use Regent::Service::Control;
use Regent::State::History;
use Regent::State::Store;
use Regent::Util::Async 'now';
use Regent::Util::Json qw(from_json to_json);

use Class::Tiny { clusters => sub { {} } };
use Regent::Util::Error qw(error_kind error_text fail);

use constant ANSWER_SECONDS => 3;

# The least time between two questions of a kind to one watcher. Proxies wait for the roles, which cost little.
my %SPACING = (status => 0.25, roles => 0.02);

sub knows ($self, $name) { return $self->clusters->{$name} }

# Rejects with [kind, text].
sub ask ($self, $name, $request, $seconds = ANSWER_SECONDS) {
    my $cluster = $self->clusters->{$name} // {};
    my $socket =
        $cluster->{directory} && Regent::Service::Control::socket_in($cluster->{directory}, 'Peer', Timeout => 0.05)
        or return _unreachable($cluster);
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
    return $self->_ask_with_others($name, { action => 'status', recent => 1 })->catch(sub ($error) {
        unknown_status($name, 'not running', $error->[1]);
    });
}

sub statuses ($self) {
    my @names = keys $self->clusters->%* or return Mojo::Promise->resolve([]);
    return Mojo::Promise->all(map { $self->status($_) } @names)->then(sub (@all) {
        [trouble_first(map { $_->[0] } @all)];
    });
}

sub roles ($self, $name) { return $self->_ask_with_others($name, { action => 'roles' }) }

sub history ($self, $name, %range) {
    return $self->_with_history($name, sub ($history) { $history->latest(%range)->get });
}

sub operation ($self, $name, $id) {
    my $find = sub ($history) {
        my $record = Regent::State::History::is_id($id) && $history->store->get("history-$id")->get;
        return { operation => $record || fail(missing => 'there is no such operation') };
    };
    return $self->_with_history($name, $find);
}

# A directory that cannot be listed must not pass for an empty history.
sub _with_history ($self, $name, $read) {
    my $cluster   = $self->clusters->{$name};
    my $directory = $cluster->{directory} // return _unreachable($cluster);
    opendir my $listing, $directory or return Mojo::Promise->reject([unreachable => "cannot list $directory: $!"]);
    my $history = Regent::State::History->new(store => Regent::State::Store->new(directory => $directory));
    my $result  = eval { $read->($history) };
    return $result
        ? Mojo::Promise->resolve($result)
        : Mojo::Promise->reject([error_kind($@) eq 'missing' ? 'missing' : 'failed', error_text($@)]);
}

# Readers wait for the next question and share it. No answer is older than its request, and the watcher's load does
# not grow with the number of readers.
sub _ask_with_others ($self, $name, $request) {
    my $turn = $self->{turns}{$name}{ $request->{action} } //= { due => 0 };
    my $ask  = sub (@) {
        %$turn = (due => now + $SPACING{ $request->{action} });
        return $self->ask($name, $request);
    };
    return $turn->{answer} //= Mojo::Promise->timer(max 0, $turn->{due} - now)->then($ask);
}

sub _unreachable ($cluster) {
    return Mojo::Promise->reject([unreachable => $cluster->{error} // 'its watcher is not running']);
}

1;
