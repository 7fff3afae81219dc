#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

# The real HAProxy, and ProxySQL or its stand-in, as Regent steers them.

use lib 't/lib';
use List::Util 'sum0';
use Test::More;
use Regent::Route::HAProxy::Hold;
use Regent::Test;
use Regent::Test::Case;
use Regent::Test::Roll    qw(make_restartable supervise);
use Regent::Test::Traffic qw(await_writer clients_of put_behind switch_under_load writer_behind);

sub readers ($box, $proxy) {
    return join ' ',
        map { $_->{port} }
        $proxy->admin(
        q{SELECT port FROM runtime_mysql_servers WHERE hostgroup_id = 20 AND status = 'ONLINE' ORDER BY port})
        if $proxy->isa('Regent::Test::ProxySQL');
    return $proxy->ports_of('app_replicas');
}

sub await_readers ($box, $proxy, $why, @databases) {
    my $wanted = join ' ', sort { $a <=> $b } map { $_->port } @databases;
    return ok wait_until("the readers are @databases", sub { readers($box, $proxy) eq $wanted }), $why;
}

# Where HAProxy can only be held by its rate, a slow machine lets one connection through for each full second.
sub fails_no_statement ($box, $proxy, $clients, $name) {
    my @holds      = map { $_->{blocked_for} } $box->history('switch');
    my $is_by_rate = $proxy->isa('Regent::Test::HAProxy')
        && Regent::Route::HAProxy::Hold::has_deadlock($proxy->admin('show info') =~ /^Version: (.*)/m);
    my $let_through = $is_by_rate ? sum0 map { int } @holds : 0;
    return cmp_ok(scalar(() = $clients->failures), '<=', $let_through, $name) || diag "held for @holds";
}

sub misdirect ($proxy, $database) {
    return $proxy->admin('set server app_primary/' . $database->name . ' state ready')
        if $proxy->isa('Regent::Test::HAProxy');
    return $proxy->admin(
        'DELETE FROM mysql_replication_hostgroups',
        "REPLACE INTO mysql_servers (hostgroup_id, hostname, port) VALUES (10, '127.0.0.1', ${\ $database->port})",
        'LOAD MYSQL SERVERS TO RUNTIME'
    );
}

for my $kind (qw(HAProxy ProxySQL)) {
    scenario "$kind: switches and a roll fail no statement; readers and a failover are followed" => sub {
        my $box     = make_restartable(cluster(gtid => 1, semisync => 1));
        my ($proxy) = put_behind($box, $kind);
        my $monitor = $box->monitor;
        await_readers($box, $proxy, 'the replicas get the reads', ($box->databases)[1, 2]);
        fails_no_statement($box, $proxy, switch_under_load($box, $proxy, 3), 'and fail no statement');

        my $clients = clients_of($box, $proxy);
        supervise($box, my $roll = $box->start_regent('roll', '--yes'));
        is $roll->exit_code, 0, 'a roll' or diag $roll->output;
        $clients->await_acks(10);
        fails_no_statement($box, $proxy, $clients->stop, 'fails none either');

        my ($primary, @replicas) = $box->roles;
        $replicas[0]->sql('STOP SLAVE SQL_THREAD');
        await_readers($box, $proxy, 'a broken replica gets no reads', $replicas[1]);
        $replicas[1]->sql('STOP SLAVE SQL_THREAD');
        await_readers($box, $proxy, 'the primary stands in for all', $primary);
        $_->sql('START SLAVE') for @replicas;
        await_readers($box, $proxy, 'until they are back', @replicas);

        $primary->crash;
        my $winner = $box->database(await_promotion($box)->{winner});
        is writer_behind($box, $proxy), $winner, 'writes reach the winner of a failover';
        $primary->start;
        await_readers($box, $proxy, 'and the old primary returns as a reader', $box->others($winner));
        unlike $monitor->output, qr/\Q${\ $proxy->password}/, 'the password is not in the log' if $kind eq 'ProxySQL';
    };

    scenario "$kind: a hold always ends" => sub {
        my $box = cluster(gtid => 1, size => 2);
        my ($proxy) = put_behind($box, $kind);
        $box->monitor->stop;
        for my $step (qw(hold withdraw block catch_up promote open retire repoint)) {
            is $box->regent('switch', '--yes', { fault => "KILL,$step" })->exit_code, -1, "a manager dies after $step";
            my $monitor = $box->monitor;
            my ($primary, $replica) = $box->roles;
            ok await_writer($box, $proxy, $primary), 'and with the next one the proxy serves';
            $box->await_replicas($primary, $replica);
            $monitor->stop;
        }

        my ($primary) = $box->roles;
        my $stuck = $proxy->client;
        $stuck->do($_) for 'BEGIN', 'SELECT * FROM app.writes';
        my $switch = $box->start_regent('switch', '--yes')->await_output(qr/nothing holds the switch up/);
        is $switch->signal('INT')->exit_code, 1,        'Ctrl-C undoes a switch';
        is writer_behind($box, $proxy),       $primary, 'and ends its hold';

        $switch = $box->write_config(hold_timeout => 1)->regent('switch', '--yes');
        is $switch->exit_code, 1, 'so does a transaction that does not end';
        like $switch->output, qr/held for 1 s.*open transaction: session \d+, app/, 'which is named';
        is writer_behind($box, $proxy),                                   $primary, 'and the proxy serves';
        is $box->regent('switch', '--yes', '--kill-blockers')->exit_code, 0,        '--kill-blockers ends it';
    };

    scenario "$kind: one that hangs, or restarts, is put right" => sub {
        my $box = cluster(gtid => 1);
        my ($first, $second) = $box->databases;
        my ($hung,  $well)   = put_behind($box, $kind, 2);
        $box->monitor;
        await_writer($box, $_, $first) for $hung, $well;
        $hung->freeze;
        like $box->regent('check')->stdout, qr/^error +$kind at \Q${\ $hung->admin_address}\E/m, 'check tries each';
        my $switch = $box->regent('switch', '--yes', '--to', $second);
        is $switch->exit_code,         10,      'a switch goes on, and says so';
        is writer_behind($box, $well), $second, 'the other has followed';

        $box->regent('pause');
        wait_until 'the monitor has given up', sub { codes_in(status_of($box)->{blockers}) =~ /proxy_failing/ };
        $hung->thaw;

        # What the switch still had to tell it may arrive now.
        my $is_wrong = sub { misdirect($hung, $first); codes_in(status_of($box)->{blockers}) =~ /proxy_wrong/ };
        ok wait_until('status is red', $is_wrong), 'status is red while it is wrong';
        $box->regent('resume');
        ok await_writer($box, $hung,          $second), 'it is put right';
        ok await_writer($box, $hung->restart, $second), 'also after a restart';
        ok wait_until('status is green', sub { status_of($box)->{ok} }), 'and status is green';
    };
}

scenario q{ProxySQL: weights, limits and other clusters' rows stay} => sub {
    my $box = cluster(gtid => 1, size => 2);
    my ($proxy) = put_behind($box, 'ProxySQL');
    $proxy->admin(
        q{UPDATE mysql_servers SET weight = port, max_connections = 77, comment = 'it''s \ mine?'},
        q{INSERT INTO mysql_servers (hostgroup_id, hostname, port, status) VALUES (30, '127.0.0.1', 1, 'OFFLINE_SOFT')},
        'LOAD MYSQL SERVERS TO RUNTIME'
    );
    is $box->regent('switch', '--yes')->exit_code, 0, 'a switch without a monitor';
    my @rows = $proxy->restart->admin('SELECT * FROM runtime_mysql_servers ORDER BY hostgroup_id');
    is "@{ pop @rows }{qw(hostgroup_id status)}",  '30 OFFLINE_SOFT', q{another cluster's row is as it was};
    is $rows[0]{port}, ($box->databases)[1]->port, 'the new writer is on disk';
    is "@$_{qw(weight max_connections comment)}", "$_->{port} 77 it's \\ mine?", 'a row has its own settings' for @rows;
};

scenario 'HAProxy: a failover ends the sessions on a frozen primary; a restart needs no monitor' => sub {
    my $box       = cluster(gtid => 1, semisync => 1, ssh => 0, settings => { failure_timeout => 1 });
    my ($primary) = $box->databases;
    my ($proxy)   = put_behind($box, 'HAProxy');
    my $monitor   = $box->monitor;
    await_writer($box, $proxy, $primary);
    my $client = $proxy->client;
    $primary->freeze;
    my $winner = $box->database(await_promotion($box)->{winner});
    ok !eval { $client->do('DO 1') }, 'its client is not left waiting';
    $monitor->stop;
    $proxy->file('state')->spew($proxy->admin('show servers state'));
    is writer_behind($box, $proxy->restart), $winner, 'the saved state outlives both';
};

done_testing;
