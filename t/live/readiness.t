#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

# Green means ready: what would spoil a failover shows beforehand, in `check`, in `status` and in an alert.

use lib 't/lib';
use Test::More;
use Regent::Test;
use Regent::Test::Case;
use Regent::Test::Lab;
use Regent::Test::Util qw(program run_or_die);

sub await_green ($box) {
    return ok wait_until('status is green', sub { status_of($box)->{ok} }), 'status is green';
}

sub await_blocker ($box, $code) {
    return wait_until "status names $code", sub {
        (grep { $_->{code} eq $code } status_of($box)->{blockers}->@*)[0];
    };
}

sub is_red ($box, $code, $saying = qr/./) {
    like await_blocker($box, $code)->{text}, $saying, "status is red for $code";
    my $findings = $box->regent('check', '--json')->json->{findings};
    return like codes_in($findings), qr/\b$code\b/, 'check names it too';
}

scenario 'what drifts turns status red, until it is mended' => sub {
    my ($box, $monitor, $primary, @replicas) = watched_cluster();
    my ($first, $second) = @replicas;
    await_green($box);

    $first->sql('SET GLOBAL read_only = 0');
    is_red($box, 'replica_writable');
    $monitor->await_output(qr/not ready: \Q$first\E: it is a writable replica/);
    $first->sql('SET GLOBAL read_only = 1');
    await_green($box);

    $second->local_sql('REVOKE RELOAD ON *.* FROM regent');
    is_red($box, 'no_privilege', qr/\Q$second\E.*GRANT RELOAD ON \*\.\* TO `regent`@`%`/);
    $second->local_sql('GRANT RELOAD ON *.* TO regent');

    $_->local_sql('ALTER USER repl ACCOUNT LOCK') for @replicas;
    is_red($box, 'cannot_follow', qr/cannot log in there/);
    $second->local_sql('ALTER USER repl ACCOUNT UNLOCK');
    await_green($box);
    is status_of($box)->{candidate}, "$second", 'the one that can be followed would win';

    $second->local_sql('REVOKE REPLICATION SLAVE ON *.* FROM repl');
    is_red($box, 'cannot_follow');
    $second->local_sql('GRANT REPLICATION SLAVE ON *.* TO repl');
    $first->local_sql('ALTER USER repl ACCOUNT UNLOCK');

    $second->local_sql('INSERT INTO app.writes (id) VALUES (1)');
    $primary->sql('INSERT INTO app.writes (id) VALUES (1)');
    my $advice = await_blocker($box, 'applier_failed')->{text};
    $second->local_sql('DELETE FROM app.writes WHERE id = 1');
    obey($box, $advice);

    $second->sql('STOP SLAVE');
    my ($stopped) = grep { $_->{code} eq 'replication_stopped' } $box->regent('check', '--json')->json->{findings}->@*;
    is status_of($box)->{servers}[2]{trouble}, "has stopped replicating; 'regent rejoin $second' starts it",
        'status says how a stopped replica is started';
    obey($box, $stopped->{remedy});

    $second->local_sql('ALTER USER regent ACCOUNT LOCK')->sql('KILL USER regent');
    await_blocker($box, 'unusable');
    $second->local_sql('ALTER USER regent ACCOUNT UNLOCK');

    $second->sql('STOP SLAVE', 'CHANGE MASTER TO IGNORE_SERVER_IDS = (2)', 'START SLAVE');
    await_green($box);
    is status_of($box)->{candidate}, "$second", 'a server whose writes another would ignore is passed over';
    $primary->crash;
    is is_replaced($box, $primary, \@replicas, rows => 5)->{winner}, "$second", 'and the failover agrees';
};

scenario 'a guarantee that goes is alerted on' => sub {
    my ($box, $monitor, $primary, $replica) = watched_cluster(semisync => 1);
    wait_until 'semi-sync is shown', sub { status_of($box)->{guarantees}{semisync} };
    await_rounds($primary, 15);
    $replica->crash;
    $monitor->await_output(qr/no longer true of \Q$primary\E that .*semi-sync keeps every/);
    $replica->start;
    $primary->sql('SET GLOBAL rpl_semi_sync_master_timeout = 1000');
    $monitor->await_output(qr/strict semi-sync was in force, and is not now/);
    is_deeply [keys status_of($box)->{guarantees}->%*], ['rescue'], 'status shows what is left';
};

sub block_feed ($host) {
    return $host->run(program('nft'), 'add rule inet lab in iif lo tcp dport > 32000 reject with tcp reset');
}

sub crash_with_tail ($primary, @replicas) {
    $_->sql('STOP SLAVE IO_THREAD') for @replicas;
    return insert_rows($primary, 10)->crash;
}

scenario 'a firewall keeps the feed away for a moment' => sub {
    my $box = lab_cluster(gtid => 1, size => 2);
    my ($primary, $replica) = $box->databases;
    $box->monitor;
    block_feed($replica->host);
    is_red($box, 'no_feed', qr/cannot connect to the helper/);
    crash_with_tail($primary, $replica);
    wait_until 'the replica is on the feed', sub { $replica->replication->{Master_User} =~ /feed/ };
    $box->lab->heal($replica->host);
    is is_replaced($box, $primary, [$replica], rows => 10)->{verdict}{name}, 'lossless', 'the verdict is lossless';
};

scenario 'a firewall keeps the feed from every replica' => sub {
    my $box = lab_cluster(gtid => 1);
    my ($primary, @replicas) = $box->databases;
    $box->monitor;
    insert_rows($primary, 5);
    $box->await_replicas($primary, @replicas);
    block_feed($_->host) for @replicas;
    crash_with_tail($primary, @replicas);
    my $record = is_replaced($box, $primary, \@replicas, rows => 5);
    is $record->{verdict}{name}, 'lost', 'the verdict is lost';
    my ($kept) = "@{$record->{notes}}" =~ /they are kept in ([^\s,]+)/;
    my $text = run_or_die($primary->software->tool('mysqlbinlog'), '--no-defaults', $kept);
    is scalar(() = $text =~ /\bWrite_rows/g), 10, 'the rescued transactions are on disk';
};

scenario 'the server has a network of its own' => sub {
    my $box = lab_cluster(gtid => 1, size => 2);
    my ($primary, $replica) = $box->databases;
    $replica->host->stop_sshd;
    my $outside =
        Regent::Test::Host->new($replica->host->%{qw(directory key_directory)}, $box->lab->add_host('outside')->%*);
    $outside->start_sshd;
    $box->sections({ server2 => { ssh_host => $outside->ip, ssh_port => $outside->ssh_port } });
    $box->write_config->monitor;
    await_green($box);
    crash_with_tail($primary, $replica);
    is_replaced($box, $primary, [$replica], rows => 10);
    $outside->stop_sshd;
};

scenario 'the vip falls off the primary, and turns up on a replica' => sub {
    my $vip = '192.0.2.200/24';
    my $box = lab_cluster(gtid => 1, size => 2, settings => { vip => $vip, vip_interface => 'eth0' });
    my ($primary, $replica) = $box->databases;
    my $holders = sub {
        join ' ', grep { join(' ', $box->lab->addresses($_->host)) =~ /\Q$vip/ } $box->databases;
    };
    $box->monitor;
    wait_until 'the primary has the vip', sub { $holders->() eq $primary };
    $box->regent('pause');
    $primary->host->run(qw(ip address del), $vip, qw(dev eth0));
    $replica->host->run(qw(ip address add), $vip, qw(dev eth0));
    is_red($box, $_) for qw(vip_absent vip_on_replica);
    $box->regent('resume');
    ok wait_until('the vip is put right', sub { $holders->() eq $primary }), 'the monitor puts it right';
    await_green($box);
};

scenario 'a replica moves to another address, and its name with it' => sub {
    my ($name, $new_ip) = ('standby.lab.test', '192.0.2.201');
    my $box = lab_cluster(gtid => 1, size => 2, sections => { server2 => { hostname => $name } });
    my ($primary, $replica) = $box->databases;

    # Only the lab's mount namespace sees this file.
    my $hosts   = $box->directory->child('hosts');
    my $name_it = sub ($ip) { $hosts->append({ truncate => 1 }, "127.0.0.1 localhost\n$ip $name\n") };
    $name_it->($replica->ip);
    run_or_die(qw(mount --no-mtab --bind), $hosts, '/etc/hosts');
    my $monitor = $box->monitor;
    await_green($box);

    $name_it->($primary->ip);
    wait_until 'the name is in doubt', sub { codes_in(status_of($box)->{blockers}) =~ /name_moved/ };
    my $host = $replica->shut_down->host;
    $host->stop_sshd;
    $host->run(qw(ip address), @$_, qw(dev eth0)) for [del => $host->ip . '/24'], [add => "$new_ip/24"];
    $name_it->($host->ip($new_ip));
    $host->start_sshd;
    $replica->start;
    $monitor->await_output(qr/has moved to \Q$new_ip/);
    await_green($box);
    crash_with_tail($primary, $replica);
    is_intact($box, primaries => [await_writable($replica)], replicas => [], rows => 10);
    run_or_die(qw(umount --no-mtab /etc/hosts));
};

scenario 'probes of a frozen primary get no host blocked' => sub {
    my $box = lab_cluster(
        gtid     => 1,
        options  => { skip_name_resolve => 0, max_connect_errors => 2 },
        settings => { failure_timeout   => 60 }
    );
    my ($primary, @replicas) = $box->databases;
    my $hosts = $box->directory->child('hosts');
    $hosts->spew(
        "127.0.0.1 localhost\n",
        map { $_->ip . ' host' . $_->ip =~ tr/.//dr . ".lab.test\n" } $box->databases,
        $box->lab->manager
    );
    run_or_die(qw(mount --no-mtab --bind), $hosts, '/etc/hosts');
    $primary->sql('FLUSH LOCAL HOSTS');
    my $monitor = $box->monitor;
    $primary->freeze;
    my $backlog = sub { scalar(() = $primary->host->run(qw(ss -Htn state close-wait)) =~ /\n/g) };
    wait_until 'many probes have given up', sub { $backlog->() >= 12 };
    $primary->thaw;
    $_->sql('STOP SLAVE', 'START SLAVE') for @replicas;
    insert_rows($primary, 5);
    is_intact($box, primaries => [$primary], replicas => \@replicas, rows => 5);
    await_green($box);
    run_or_die(qw(umount --no-mtab /etc/hosts));
};

done_testing;
