#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

use lib 't/lib';
use Cpanel::JSON::XS 'decode_json';
use IO::Select;
use IO::Socket::IP;
use IO::Socket::UNIX;
use Test::More;
use Regent::Service::Supervisor;
use Regent::Test;
use Regent::Test::Case 'holds_for';
use Regent::Test::Fleet;
use Regent::Test::HAProxy;
use Regent::Test::Util qw(checkout program run_or_die);

needs($_, program($_)) for qw(haproxy promtool);

my $marked  = '<img src=x onerror=alert(1)>"&';
my $fleet   = Regent::Test::Fleet->new;
my @boxes   = map { $fleet->add($_) } qw(one two three), $marked;
my $notify  = IO::Socket::UNIX->new(Type => SOCK_DGRAM, Local => "\0regent-test-notify-$$");
my $service = $fleet->start('--log-format=text', { env => { NOTIFY_SOCKET => "\@regent-test-notify-$$" } });
my %bearer  = (headers => { Authorization => 'Bearer ' . $fleet->token });

sub watcher_of ($name) {
    return (grep { $_->{cluster} eq $name } $fleet->statuses)[0]{monitor}{pid};
}

subtest 'systemd is told' => sub {
    my @messages = map { $notify->recv(my $message, 99); $message } 1, 2;
    is_deeply \@messages, ['READY=1', 'WATCHDOG=1'], 'readiness, then the watchdog';

    local $ENV{NOTIFY_SOCKET} = "\@regent-test-notify-$$";
    local $SIG{ALRM}          = sub { die "it waits for a reader\n" };
    alarm 60;
    ok grep({ !Regent::Service::Supervisor::notify('WATCHDOG=1') } 1 .. 2000), 'what nobody reads is dropped';
    alarm 0;
    undef $notify;
};

subtest 'a hung watcher delays no other; a dead one is restarted' => sub {
    my $hung = watcher_of('three');
    kill STOP => $hung;
    $fleet->lose_a_rack(2);
    kill KILL => $hung;
    $service->await_output(qr/three is not watched, and will be started again: it was killed/);
    ok wait_until('it watches again', sub { my $pid = watcher_of('three'); $pid && $pid != $hung }), 'restarted';
};

subtest 'HUP adds and drops clusters, and a bad file harms no other' => sub {
    my $kept = watcher_of('three');
    $fleet->directory->child('broken.cnf')->spew("[server1]\nhostnam=x\n");
    $fleet->add('added');
    $fleet->directory->child('two.cnf')->remove;
    $service->signal('HUP')->await_output(qr/broken is not watched.*Did you mean hostname/);
    $fleet->await_ok(3);
    is watcher_of('three'), $kept, 'the others run on';
    my $status = $fleet->regent('status')->finish;
    is $status->exit_code, 1, 'status --conf-dir exits 1';
    like $status->stdout,
        qr/\ACluster.*\nbroken +TROUBLE.*\none +TROUBLE.*no replica can be promoted.*\n(?:.* ok .*\n){3}\z/,
        'with trouble first';
    ok wait_until('the dropped one has stopped', sub { $service->stderr =~ /two: stopped/ }),
        'the dropped one is let go';
};

subtest 'the API' => sub {
    my $status_of = sub (@request) { $fleet->http(@request)->{status} };
    is $status_of->(POST => '/api/clusters/three/pause'), 401, 'no token';
    is $status_of->(POST => '/api/clusters/three/switch', headers => { Authorization => 'Bearer wrong' }), 401,
        'a wrong one';
    is $status_of->(POST => '/api/clusters/nowhere/pause', %bearer), 404, 'no such cluster';
    is $status_of->(POST => '/api/clusters/three/switch', %bearer, content => $_), 400, "a bad body: $_"
        for '{"dry_run":"no"}', '{"too":"x"}', '[', '{"to":"db9"}';
    my $client = IO::Socket::IP->new(PeerHost => '127.0.0.1', PeerPort => $fleet->port);
    print {$client} "POST /api/clusters/three/pause HTTP/1.1\r\nContent-Length: 1000000000\r\n\r\n", 'x' x 20_000;
    like scalar readline $client, qr/ 413 /, 'an oversized request is refused before it has been sent';

    is $status_of->(POST => '/api/clusters/three/pause', %bearer, content => '{"for":"10m"}'),  200,      'pause';
    is decode_json($fleet->http(GET => '/api/clusters/three')->{content})->{blockers}[0]{code}, 'paused', 'shows';
    is $status_of->(POST => '/api/clusters/three/resume', %bearer),                             200,      'resume';
    is decode_json($fleet->http(GET => '/api/clusters/one/history')->{content})->{operations}[0]{kind}, 'failover',
        'history';
};

subtest 'Prometheus' => sub {
    my $metrics = $fleet->directory->child('metrics');
    $metrics->spew_raw($fleet->http(GET => '/metrics')->{content});
    like $metrics->slurp, qr/^regent_failover_blocked\{cluster="one",reason="cooldown"\} 1$/m, 'a metric';
    is run_or_die('sh', '-c', "promtool check metrics < '$metrics'"), '', 'promtool accepts them';
    like $metrics->slurp, qr/^regent_hold\{cluster="one",kind="cooldown"\} 1$/m, 'a hold';
    like $metrics->slurp, qr/^regent_alert\{cluster="one",.*event="failover"/m,  'an alert';
    like run_or_die(qw(promtool test rules), checkout . '/t/fixtures/prometheus-rules-test.yml'), qr/SUCCESS/,
        'the rules fire as they should';
};

subtest 'a client behind HAProxy follows a switch and a failover, and outlives Regent' => sub {
    my $box = $fleet->add('app', size => 3, semisync => 1);
    my ($first, $second, $third) = $box->databases;
    $service->signal('HUP');
    $fleet->await_ok(3);
    $box->await_memory;
    my $haproxy = Regent::Test::HAProxy->start($box, sample => 'haproxy.cfg', agent_port => $fleet->port);
    my ($writes, $reads) = ($haproxy->address, $haproxy->read_address);
    my $reaches = sub ($address) { $haproxy->client($address)->selectrow_array('SELECT @@server_id') };
    my $writer  = Regent::Test::Writer->start($box->directory, [[$writes]], retry => 0.02);
    $writer->await_acks(10);
    isnt wait_until('a replica serves reads', sub { $reaches->($reads) }), 1, 'reads go to a replica';

    is decode_json($fleet->http(POST => '/api/clusters/app/switch', %bearer, content => '{"to":"server2"}')->{content})
        ->{outcome}, 'done', 'a switch over HTTP';
    $writer->await_acks(10);
    ok wait_until('writes reach server2', sub { $reaches->($writes) == 2 }), 'the client follows it';
    $second->crash;
    my $winner = $box->database($box->await_operation('failover')->{winner});
    $writer->await_acks(10);
    is scalar($writer->stop->missing_on($winner)), 0, 'no acknowledged write is missing';

    my $id     = $winner->options->{server_id};
    my $serves = sub {
        eval {
            holds_for(1, sub { $reaches->($writes) == $id });
        } // diag $@, $haproxy->admin('show servers state');
    };
    wait_until 'HAProxy has been told of the old primary too',
        sub { $haproxy->ports_of('app_primary') eq $winner->port };
    kill STOP => my $watcher = watcher_of('app');
    ok $serves->(), 'HAProxy keeps the primary while the watcher hangs';
    kill CONT => $watcher;
    unlike $service->stop->output, qr/\bweb: /, 'the checks that it gave up on are not logged';
    ok $serves->(), 'it keeps it while Regent is down';
    $haproxy->file('state')->spew($haproxy->admin('show servers state'));
    $haproxy->restart;
    ok $serves->(), 'also after its own restart';
    my $next = $fleet->regent('monitor', '--listen', '127.0.0.1:' . $fleet->port)->await_output(qr/app: watching/);
    ok $serves->(), 'and while Regent starts again';
    $next->stop;
};

done_testing;
