#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

# Each release of etcd has its own way to refuse. None may pass for an answer, and each leads to a new token.

use lib 't/lib';
use IO::Socket::IP;
use Mojolicious;
use Mojo::Server::Daemon;
use Path::Tiny 'tempdir';
use POSIX '_exit';
use Test::More;
use Regent::Config;
use Regent::State::EtcdStore;
use Regent::Test 'needs';
use Regent::Test::Case 'scenario';
use Regent::Test::Etcd;
use Regent::Test::Util qw(end_process program);
use Regent::Util::Etcd;
use Regent::Util::Log;

my $directory = tempdir;
my $expired   = 'etcdserver: invalid auth token';
my $full      = 'etcdserver: mvcc: database space exceeded';
my %REFUSAL   = (
    'error-field' =>
        sub ($c) { $c->render(status => 401, json => { code => 16, message => $expired, error => $expired }) },
    'message-only' => sub ($c) { $c->render(status => 401, json => { code  => 16, message => $expired }) },
    'in-a-stream'  => sub ($c) { $c->render(status => 200, json => { error => { code => 16, message => $expired } }) },
    'server-error' => sub ($c) { $c->render(status => 500, json => { code  => 2, message => 'revision is old' }) },
    'hang-up'      => sub ($c) { Mojo::IOLoop->stream($c->render_later->tx->connection)->close },
);

# A stand-in for the gateway. The start of the path says how it refuses; only its first token has expired.
sub answer ($c) {
    state(%tokens_given, $writes);
    my ($way, $method) = map { $c->stash($_) } qw(way method);
    my $token = $c->req->headers->authorization // '';
    return $c->render(status => 429, json => { code => 8, message => $full })   if $way eq 'full';
    return $c->render(json => { status => 'welcome' })                          if $way eq 'stranger';
    return $c->render(json => { header => {}, token => ++$tokens_given{$way} }) if $method eq 'auth/authenticate';
    return $c->render(json => { header => { writes => $writes } })              if $method eq 'kv/range';
    return ++$writes && $c->render_later                                        if $way eq 'silence';
    return $REFUSAL{ $way =~ s/-twice//r }->($c)                                if $token eq '1';
    return $c->render(json => { header => {}, succeeded => \1 });
}

my $listener = IO::Socket::IP->new(LocalHost => '127.0.0.1', Listen => 16);
my $gateway  = 'http://127.0.0.1:' . $listener->sockport;
my $pid      = fork // die $!;
if (!$pid) {
    alarm 300;
    my $app = Mojolicious->new(mode => 'production');
    $app->routes->post('/#way/v3/*method' => \&answer);
    Mojo::Server::Daemon->new(app => $app, listen => ['http://*?fd=' . fileno $listener], silent => 1)->run;
    _exit(0);
}
END { local $? = $?; end_process($pid) }

sub client ($urls, $password = 'sesame') {
    my $file = $directory->child('app.cnf');
    $file->spew(
        "[server1]\nhostname=127.0.0.1\netcd_user=root\netcd_password=$password\n[server2]\nhostname=127.0.0.2\n");
    my $client = Regent::Util::Etcd->new(urls => $urls, config => Regent::Config->load("$file", global => '/dev/null'));
    $client->http->seconds(20);
    return $client;
}

sub store_with ($client) {
    state @homes;
    push @homes, tempdir;
    my $files = Regent::State::Store->new(directory => "$homes[-1]");
    my $log   = Regent::Util::Log->new(silent => 1);
    return Regent::State::EtcdStore->new(etcd => $client, files => $files, name => 'here', log => $log);
}

sub outcome_of ($work) {
    return eval { $work->get } // "$@";
}

sub write_state ($client, $number) {
    return $client->transact([], $client->put('documents/state', qq({"format":1,"number":$number})));
}

is outcome_of(write_state(client("$gateway/$_"), 1)), 1, "a token is renewed: $_" for sort keys %REFUSAL;

scenario 'two calls meet the same expired token' => sub {
    my $client = client("$gateway/error-field-twice");
    is_deeply [map { outcome_of($_) } map { write_state($client, $_) } 1, 2], [1, 1], 'both succeed';
};

scenario 'a write that gets no answer is not sent again' => sub {
    my $client = client("$gateway/silence");
    $client->call('kv/range')->get;
    $client->http->seconds(0.2);
    like outcome_of(write_state($client, 1)), qr/does not answer/, 'it fails';
    $client->http->seconds(20);
    is $client->call('kv/range')->get->{header}{writes}, 1, 'and was sent once';
};

for my $way (qw(full stranger)) {
    scenario "a reply that is no answer is not an empty etcd: $way" => sub {
        my $store = store_with(client("$gateway/$way"));
        $store->files->put(
            journal => { id => 1, kind => 'failover', started => 1, notes => [], timeline => [], step => 'lock' });
        like outcome_of($store->follow), $way eq 'full' ? qr/space exceeded.*etcdctl/ : qr/etcd refuses/, 'it fails';
        ok -e $store->file_of('journal'), 'and the journal is kept';
    };
}

scenario 'a real etcd' => sub {
    needs('etcd', program('etcd'));
    my $etcd   = Regent::Test::Etcd->new(size => 1);
    my $client = client($etcd->urls);
    my $store  = store_with($client);
    ok write_state($client, 1)->get, 'an account does no harm while etcd asks for none';
    $store->follow->get;
    write_state($client, $_)->get for 2, 3;
    my $revision = $etcd->call('kv/range', key => 'AA==')->{header}{revision};
    ok $etcd->call('kv/compaction', revision => $revision, physical => \1)->{header}, 'etcd is compacted';
    $store->follow->get;
    is $store->get('state')->get->{number}, 3, 'and a standby follows past that';

    $etcd->require_password('sesame');
    ok write_state($client, 4)->get, 'it logs in once it must';
    $etcd->call('auth/user/changepw', name => 'root', password => 'sesame');
    is outcome_of(write_state($client, 5)), 1, 'and again when its token is void';
    like outcome_of(write_state(client($etcd->urls, 'wrong'), 6)), qr/authentication failed.*etcd_password/,
        'a wrong password is named';
};

done_testing;
