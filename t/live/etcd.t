#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

use lib 't/lib';
use Cpanel::JSON::XS 'decode_json';
use HTTP::Tiny;
use IO::Socket::IP;
use IO::Socket::UNIX;
use Test::More;
use Regent::Test;
use Regent::Test::Etcd;
use Regent::Test::Software;
use Regent::Test::Util qw(certificates end_process free_port program spawn);

needs('etcd', program('etcd'));

# A manager on a host of its own: the same config, with another directory.
sub manager ($box, $etcd, $home, %options) {
    my $config = $box->directory->child($home, 'app.cnf');
    $config->touchpath->spew_raw($box->config->slurp_raw =~ s{^(manager_workdir=.*)/work$}{$1/$home}mr);
    return $box->command('regent', 'monitor', '--conf', $config, '--etcd', $etcd->urls, \%options);
}

for my $signal (qw(KILL STOP)) {
    subtest "the active manager gets $signal in the middle of a failover, and the other finishes it" => sub {
        my ($etcd, $box) = (Regent::Test::Etcd->new, sandbox(settings => { lock_timeout => 3 }));
        my ($primary, $winner, $other) = $box->databases;
        $box->write_config($box->hook('master_ip_failover_script'), publish_etcd => $etcd->urls);
        my $active = manager($box, $etcd, 'first', fault => "$signal,collect")->await_output(qr/watching/);
        wait_until 'the state is shared',
            sub { keys decode_json($etcd->get('/regent/app/documents/state'))->{processes}->%* == 3 };
        my $standby = manager($box, $etcd, 'work')->await_output(qr/standing by for/);
        like $box->regent('pause')->stderr, qr/standing by; ask the one in charge/, 'the standby takes no orders';
        end_process(($etcd->pids)[0]);
        wait_until 'etcd has a leader', sub { $etcd->call('kv/put', key => 'AA==')->{header} };
        wait_until 'the active manager is in step with it',
            sub { $active->stderr !~ /staying in charge(?!.*etcd answers again)/s };

        $_->sql('STOP SLAVE IO_THREAD') for $winner, $other;
        insert_rows($primary, 10)->crash;
        $standby->await_output(qr/found an unfinished failover/);
        is $box->await_operation('failover')->{verdict}{name},     'lossless',    'it is finished, and lossless';
        is decode_json($etcd->get('/regent/app/primary'))->{port}, $winner->port, 'the address is published';

        if ($signal eq 'STOP') {
            my $hook_calls = sub {
                scalar grep { "@$_" !~ /--command=status/ } $box->hook_calls;
            };
            my ($calls, $state) = ($hook_calls->(), $etcd->get('/regent/app/primary'));
            $active->signal('CONT')->await_output(qr/standing by for/);
            wait_until 'its journal is gone', sub { !-e $box->directory . '/first/app.regent/journal.json' };
            is_deeply [$hook_calls->(), $etcd->get('/regent/app/primary')], [$calls, $state],
                'woken, the first calls no hook and publishes nothing';
            is scalar(() = $active->stop->stderr =~ /takes writes/g), 0, 'and opens nobody';
        }
        insert_rows($winner, 5);
        is_intact($box, primaries => [$winner], replicas => [$other], rows => 15);
    };
}

subtest 'with TLS and a password: a file journal moves in, and a failover goes on without etcd' => sub {
    my $tls  = certificates();
    my $etcd = Regent::Test::Etcd->new(size => 1, tls => $tls);
    my $box =
        sandbox(gtid => 1, settings => { etcd_ca => "$tls/ca.pem", etcd_user => 'root', etcd_password => 'wrong' });
    my ($first, $second, $third) = $box->databases;
    $etcd->require_password('open sesame');
    my $id = $box->regent('switch', '--yes', '--json')->json->{id};
    manager($box, $etcd, 'work')->await_output(qr/etcd refuses.*standing by.*etcd_password/)->stop;

    my $monitor =
        manager($box->write_config(etcd_password => 'open sesame'), $etcd, 'work')->await_output(qr/watching/);
    is decode_json($etcd->get("/regent/app/documents/history-$id"))->{winner}, "$second", 'the history is in etcd';
    $box->await_memory;
    my $writer = $box->writer;
    kill STOP => $etcd->pids;
    $monitor->await_output(qr/staying in charge/);
    $writer->await_acks(500);
    is scalar($box->history), 1, 'losing etcd changes nothing';
    $second->crash;
    my $record = $box->await_operation('failover');
    my $winner = $box->database($record->{winner});
    is_intact(
        $box,
        writer    => $writer,
        primaries => [$second,                       $winner],
        replicas  => [grep { $_ ne $winner } $first, $third]
    );
    kill CONT => $etcd->pids;
    ok wait_until('etcd has caught up', sub { $etcd->get("/regent/app/documents/history-$record->{id}") }),
        'and it is told afterwards';
};

subtest 'Consul, a webhook, and JSON to syslog' => sub {
    my $program = Regent::Test::Software::cache()->child('consul/bin/consul');
    needs('Consul; run tools/setup', -x $program);
    my $box = sandbox(size => 2);
    my ($primary, $winner) = $box->databases;
    my $port   = free_port();
    my $consul = spawn(
        [
            $program, qw(agent -dev -bind=127.0.0.1 -dns-port=-1 -grpc-port=-1 -serf-wan-port=-1),
            "-http-port=$port",
            '-server-port=' . free_port(),
            '-serf-lan-port=' . free_port(),
            '-hcl=disable_update_check=true'
        ],
        log => $box->directory . '/consul.log'
    );
    my $http    = HTTP::Tiny->new(no_proxy => '127.0.0.1');
    my $key     = "http://127.0.0.1:$port/v1/kv/regent/app/primary";
    my $entry   = sub { decode_json($http->get("$key?raw")->{content}) };
    my $webhook = IO::Socket::IP->new(LocalHost => '127.0.0.1', Listen => 9, Timeout => 60);
    my $syslog  = IO::Socket::UNIX->new(Type => SOCK_DGRAM, Local => $box->directory . '/log', Blocking => 0);
    $syslog->blocking(0);
    wait_until 'Consul answers', sub { $http->put("$key-ready")->{success} };

    $box->write_config(
        publish_consul => "http://127.0.0.1:$port",
        webhook_url    => 'http://127.0.0.1:' . $webhook->sockport . '/secret-path'
    );
    my $monitor = $box->start_regent('monitor', '--syslog', $box->directory . '/log', '--log-format=json');
    is wait_until('it is published', $entry)->{port}, $primary->port, 'the primary is published at the start';
    $box->await_memory;
    $primary->crash;
    my $logged = '';
    wait_until 'the failover is logged',
        sub { my $line; $logged .= "$line\n" while defined $syslog->recv($line, 65_536); $logged =~ /was replaced/ };
    is_deeply [$entry->()->@{qw(port promotion)}], [$winner->port, 1], 'and after a failover, with its number';
    is decode_json(($logged =~ /regent\[\d+\]: (\{.*\})/)[0])->{cluster}, 'app', 'syslog gets JSON';

    my ($caller, $request) = (scalar $webhook->accept, '');
    sysread $caller, $request, 9999, length $request or last until $request =~ /\}\z/;
    like $request, qr{\APOST /secret-path .*"cluster":"app".*"event":"\w+"}s, 'the webhook gets the alerts';
    end_process($consul);
};

done_testing;
