package Regent::Web;

use v5.26;
use warnings;
use experimental 'signatures';

# The HTTP side of a monitor: the page, the JSON API, the metrics and the health routes. See docs/http.md.

use parent 'Mojolicious';

use Digest::SHA 'sha256';
use Encode ();
use List::Util 'first';
use Mojo::File 'curfile';
use Mojo::IOLoop;
use Mojo::Server::Daemon;
use Mojo::Util 'secure_compare';
use Regent::Config::Parameters 'seconds_in';
use Regent::State::History;
use Regent::Util::Json qw(from_json public_json);
use Regent::Util::Log;
use Regent::Web::Fleet;
use Regent::Web::Metrics 'metrics';
use Scalar::Util 'weaken';

use constant { LARGEST_REQUEST => 16_384, REQUEST_SECONDS => 10,  OPERATION_SECONDS => 600 };
use constant { HISTORY         => 20,     LONGEST_HISTORY => 100, USABLE_LAG        => 30 };

my %STATUS = (usage => 400, missing => 404, refused => 409, lock => 409, unreachable => 503);

# $supervisor is a socket on which each line lists the clusters.
sub serve ($class, $listener, $supervisor, $token, $request_seconds = REQUEST_SECONDS) {
    my $self = $class->new(mode => 'production', token => $token, fleet => Regent::Web::Fleet->new);
    $self->hook(after_build_tx => sub ($tx, $) { _close_if_unfinished($tx, $request_seconds) });
    my ($stream, $buffer) = (Mojo::IOLoop::Stream->new($supervisor), '');
    Mojo::IOLoop->stream($stream);
    $stream->timeout(0);
    $stream->on(close => sub (@) { Mojo::IOLoop->stop });
    $stream->on(read =>
            sub ($, $bytes) { $buffer .= $bytes; $self->{fleet}->clusters(from_json($1)) while $buffer =~ s/\A(.*)\n// }
    );
    Mojo::Server::Daemon->new(
        app                => $self,
        listen             => ['http://*?fd=' . fileno $listener],
        silent             => 1,
        inactivity_timeout => $request_seconds
    )->run;
    return 0;
}

sub startup ($self) {
    $self->max_request_size(LARGEST_REQUEST);
    my $log = Regent::Util::Log->new(name => 'web');
    $self->log->level('error')->unsubscribe('message')->on(message => sub ($, $, @words) { $log->error("@words") });
    $self->exception_format('txt');
    $self->static->paths([curfile->sibling('Web', 'public')->to_string])->extra({});
    $self->hook(before_dispatch => \&_protect);

    my $routes = $self->routes;
    $routes->get('/' => sub ($c) { $c->reply->static('index.html') });
    $routes->get(
        '/api/clusters' => sub ($c) {
            _reply(
                $c,
                $c->app->{fleet}->statuses->then(sub ($all) {
                    +{ clusters => $all };
                })
            );
        }
    );
    $routes->get('/metrics'                        => \&_metrics);
    $routes->get('/health/#cluster/<role>/#server' => [role => [qw(primary replica)]] => \&_health);

    my $cluster = $routes->under('/api/clusters/#cluster' => \&_is_known);
    $cluster->get('/'        => sub ($c) { _reply($c, $c->app->{fleet}->status(_name($c))) });
    $cluster->get('/history' => \&_history);
    $cluster->get(
        '/history/#operation' => sub ($c) { _reply($c, $c->app->{fleet}->operation(_name($c), $c->stash('operation'))) }
    );
    $routes->under('/api/clusters/#cluster' => \&_is_authorised)->under('/' => \&_is_known)
        ->post('/:order' => [order => [qw(pause resume switch)]] => \&_act);
    return;
}

# The inactivity timeout starts anew with each byte, so alone it never ends a request that drips in.
sub _close_if_unfinished ($tx, $seconds) {
    weaken $tx;
    my $close = sub (@) {
        my $stream = $tx && Mojo::IOLoop->stream($tx->connection);
        $stream->close if $stream;
    };
    my $timer = Mojo::IOLoop->timer($seconds => $close);
    return $tx->on(request => sub (@) { Mojo::IOLoop->remove($timer) });
}

sub _protect ($c) {
    my $headers = $c->res->headers;
    $headers->content_security_policy(q{default-src 'self'; img-src 'self' data:; frame-ancestors 'none'});
    $headers->header('X-Content-Type-Options' => 'nosniff');
    $headers->cache_control('no-cache');
    return $c->req->error
        && _error($c, $c->req->is_limit_exceeded ? 413 : 400, 'the request is malformed, or larger than 16 KB');
}

sub _name ($c) { return Encode::encode('UTF-8', $c->stash('cluster')) }

sub _is_known ($c) { return $c->app->{fleet}->knows(_name($c)) || _error($c, 404, 'there is no such cluster') && undef }

sub _is_authorised ($c) {
    my $token = $c->app->{token}
        // return _error($c, 403, 'changes over HTTP are off; start the monitor with --token-file') && undef;
    return 1 if secure_compare(sha256($c->req->headers->authorization // ''), sha256("Bearer $token"));
    $c->res->headers->www_authenticate('Bearer');
    return _error($c, 401, 'this needs the header Authorization: Bearer TOKEN') && undef;
}

sub _history ($c) {
    my $limit  = $c->param('limit') // HISTORY;
    my $before = $c->param('before');
    return _error($c, 400, '"limit" takes a number from 1 to ' . LONGEST_HISTORY)
        if $limit !~ /\A[1-9]\d*\z/a || $limit > LONGEST_HISTORY;
    return _error($c, 400, '"before" takes the id of an operation')
        if defined $before && !Regent::State::History::is_id($before);
    return _reply($c, $c->app->{fleet}->history(_name($c), limit => $limit, before => $before));
}

sub _act ($c) {
    my ($fleet, $name, $action) = ($c->app->{fleet}, _name($c), $c->stash('order'));
    my $body    = length $c->req->body ? eval { from_json($c->req->body) } : {};
    my %allowed = map { $_ => 1 } 'dry_run',
        $action eq 'pause' ? qw(for reason) : $action eq 'switch' ? qw(to kill_blockers) : ();
    return _error($c, 400, 'the body must be a JSON object, with any of: ' . join ', ', sort keys %allowed)
        if ref $body ne 'HASH'
        || grep { !$allowed{$_} || (/\A(?:for|reason|to)\z/ ? ref $body->{$_} : !Cpanel::JSON::XS::is_bool($body->{$_})) }
        keys %$body;
    my $seconds =
        defined $body->{for}
        ? seconds_in($body->{for}) || return _error($c, 400, '"for" takes a time such as "30m"')
        : undef;

    $c->inactivity_timeout(OPERATION_SECONDS);
    my %request = ($body->%{qw(to reason kill_blockers dry_run)}, action => $action, seconds => $seconds);
    return _reply($c,
        $fleet->ask($name, { %request, by => 'the API, from ' . $c->tx->remote_address }, OPERATION_SECONDS));
}

# The reason phrase is what HAProxy's agent check reads. It ignores "unknown", so a manager that cannot tell, or
# is not there, changes nothing. Of "down" and "maint", only the latter is kept in its state file.
sub _health ($c) {
    my ($fleet, $role, $id) = ($c->app->{fleet}, $c->stash('role'), $c->stash('server'));
    my $answer = sub ($code, $words) {
        $c->res->message($words);
        $c->render(text => "$words\n", format => 'txt', status => $code);
    };
    my $limit = seconds_in($c->param('lag') // USABLE_LAG) // return $answer->(400, 'unknown');
    return $answer->(404, 'unknown') if !$fleet->knows(_name($c));

    my $judge = sub ($roles) {
        my $row = first { $_->{id} eq $id || $_->{section} eq $id } $roles->{servers}->@*;
        return $answer->(404, 'unknown') if !$row;
        my $is_usable = $role eq 'primary' ? $row->{is_primary} : $row->{is_replica} && ($row->{lag} // 0) <= $limit;
        return $answer->(
              defined $row->{"is_$role"}
            ? $is_usable
                    ? (200, 'ready up')
                    : (503, $c->param('maint') ? 'down maint' : 'down')
            : (503, 'unknown')
        );
    };
    return _when_ready($c, $fleet->roles(_name($c)), $judge, sub (@) { $answer->(503, 'unknown') });
}

sub _metrics ($c) {
    $c->res->headers->content_type('text/plain; version=0.0.4; charset=utf-8');
    return _when_ready($c, $c->app->{fleet}->statuses, sub ($all) { $c->render(data => metrics($all)) });
}

# An operation's record says with its exit code how it went.
sub _reply ($c, $promise) {
    my $status_of = sub ($exit) { !$exit || $exit == 10 ? 200 : $exit == 1 ? 409 : 500 };
    return _when_ready(
        $c, $promise,
        sub ($result) {
            $c->render(data => public_json($result, 1), format => 'json', status => $status_of->($result->{exit}));
        },
        sub ($error) { _error($c, $STATUS{ $error->[0] } // 500, $error->[1]) },
    );
}

# A client that has hung up takes its transaction with it, and rendering without one dies.
sub _when_ready ($c, $promise, $on_result, $on_error = sub ($error) { die $error }) {
    $c->render_later;
    return $promise->then(
        sub ($result) { $c->tx && $on_result->($result) },
        sub ($error) { $c->tx  && $on_error->($error) },
    );
}

sub _error ($c, $status, $text) {
    return $c->render(data => public_json({ error => $text }, 1), format => 'json', status => $status);
}

1;
