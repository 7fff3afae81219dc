#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

use lib 't/lib';
use Test::More;
use Regent::Test;
use Regent::Test::Util 'end_process';

sub move ($box, $replica, $source, %more) {
    $replica->sql('STOP SLAVE');
    return $box->attach($replica, $source, %more);
}

for my $case ([software => 'mariadb'], in_full([software => '8.4', gtid => 1])) {
    subtest "master-master: a switch keeps the ring, and a failover survives it (@$case)" => sub {
        my $box = sandbox(@$case, sections => { server3 => { candidate_master => 1 } });
        my ($active, $passive, $replica) = $box->databases;
        $active->sql('SET GLOBAL gtid_slave_pos = @@gtid_binlog_pos') if $active->software->is_mariadb;
        $box->attach($active, $passive);
        my $monitor = $box->monitor;
        my $writer  = $box->writers_everywhere;
        $writer->await_acks(10);
        my $switch = $box->regent('switch', '--yes', '--to', 'server2');
        is $switch->exit_code, 0, 'switched' or diag $switch->output;
        ok wait_until('the ring is closed', sub { $active->follows($passive) && $passive->follows($active) }),
            'each follows the other';
        $writer->await_acks(10);
        $passive->crash;
        my $winner = $box->database($box->await_operation('failover')->{winner});
        $passive->start;
        is $box->await_operation('rejoin')->{outcome}, 'done', 'the crashed side is compared before it counts again';
        is_intact(
            $box,
            writer    => $writer,
            primaries => [$active, $passive, $winner],
            replicas  => [grep { $_ ne $winner } $box->databases]
        );
    };
}

subtest 'replicas of replicas' => sub {
    my $box = sandbox(
        gtid     => 1,
        size     => 4,
        settings => { failure_timeout => 1 },
        sections => { server4         => { multi_tier_slave => 1, candidate_master => 1 } }
    );
    my ($primary, $winner, $middle, $leaf) = $box->databases;
    move($box, $leaf, $middle);
    my $monitor = $box->monitor;
    insert_rows($primary, 10);
    $box->await_replicas($primary, $winner, $middle);
    $primary->crash;
    is $box->await_operation('failover')->{winner}, "$winner", 'the second tier is not promoted';
    insert_rows($winner, 10);
    $box->await_replicas($winner, $middle);
    $box->await_replicas($middle, $leaf);

    $middle->crash;
    insert_rows($winner, 10);
    is $box->await_operation('rejoin')->{server}, "$leaf", 'when its source dies, the orphan is moved';
    is_intact($box, primaries => [$winner], replicas => [$leaf], rows => 30);
};

for my $software ('8.0', in_full('mariadb')) {
    subtest "$software: a named channel beside another cluster's, a delayed replica, and a filtered one" => sub {
        my $foreign = sandbox(
            software => $software,
            size     => 2,
            ssh      => 0,
            each     => { server1 => { server_id => 77, loose_gtid_domain_id => 7 } }
        );
        my $box = sandbox(
            software => $software,
            size     => 4,
            sections => { server3 => { candidate_master       => 1 }, server4 => { no_master => 1 } },
            each     => { server4 => { replicate_ignore_table => 'app.secret' } }
        );
        my ($primary, $winner, $delayed, $mixed, $stranger) = ($box->databases, $foreign->databases);
        $mixed->sql('STOP SLAVE', 'RESET SLAVE ALL');
        $box->attach($mixed, $primary,  channel => 'own');
        $box->attach($mixed, $stranger, channel => 'other');
        move($box, $delayed, $primary, MASTER_DELAY => 3600);
        my $monitor = $box->monitor;
        my $other   = $mixed->replication('other');

        $mixed->sql($software eq 'mariadb' ? q{STOP SLAVE 'own' IO_THREAD} : q{STOP SLAVE IO_THREAD FOR CHANNEL 'own'});
        insert_rows($primary, 5);
        $delayed->sql('STOP SLAVE IO_THREAD');
        insert_rows($primary->sql('CREATE TABLE app.secret (id INT PRIMARY KEY)', 'INSERT INTO app.secret VALUES (1)'),
            5);
        $primary->crash;
        my $record = $box->await_operation('failover');
        is_deeply [@$record{qw(winner exit)}], ["$winner", 0], 'the delayed replica is neither promoted nor waited for'
            or diag $monitor->output;
        is $delayed->replication->{SQL_Delay},                 3600, 'it keeps its delay';
        is $delayed->value('SELECT COUNT(*) FROM app.writes'), 0,    'and has applied nothing early';

        insert_rows($winner, 5);
        $stranger->sql('CREATE DATABASE elsewhere');
        wait_until 'both channels flow', sub {
            $mixed->follows($winner, 'own')
                && $mixed->has_reached($winner,   'executed', 'own')
                && $mixed->has_reached($stranger, 'executed', 'other');
        };
        is $mixed->replication('other')->{Relay_Log_File}, $other->{Relay_Log_File},
            'the other channel was never restarted';
        is_deeply $mixed->checksums, { 'app.writes' => $winner->checksums->{'app.writes'} },
            'the filter still holds, and nothing else is missing';

        # An hour passes: the delay is shortened without discarding the relay log.
        $monitor->stop;
        my $status = $delayed->sql('STOP SLAVE SQL_THREAD')->replication;
        $delayed->sql(
            "CHANGE MASTER TO MASTER_DELAY = 0, RELAY_LOG_FILE = '$status->{Relay_Log_File}', RELAY_LOG_POS = $status->{Relay_Log_Pos}",
            'START SLAVE SQL_THREAD'
        );
        $monitor = $box->monitor;
        wait_until 'the delayed replica is attached', sub { $delayed->follows($winner) };
        is $delayed->replication->{SQL_Delay}, 3600, 'with the delay that it had at the failover';
        is_deeply [$delayed->value('SELECT COUNT(*) FROM app.writes'),
            $delayed->value('SELECT COUNT(*) FROM app.secret')],
            [10, 1], 'and all that the old primary wrote';
    };
}

subtest 'a binlog server has what no replica received; the failover stays in the site' => sub {
    my $box = sandbox(
        software => '8.4',
        gtid     => 1,
        sections => {
            server1 => { site => 'east' },
            server2 => { site => 'west', candidate_master => 1 },
            server3 => { site => 'east' }
        }
    );
    my ($primary, $far, $near) = $box->databases;
    my $copies = $far->directory->child('copies');
    $copies->mkpath;
    my $copier = $far->host->start([
        $primary->software->tool('mysqlbinlog'),
        qw(--no-defaults --raw --stop-never --read-from-remote-server -uroot --connection-server-id=99),
        '--socket=' . $primary->socket,
        "--result-file=$copies/", 'bin.000001'
    ]);
    $box->sections->{binlog1} = {
        hostname          => '127.0.0.1',
        ssh_port          => $far->host->ssh_port,
        master_binlog_dir => $copies,
        remote_workdir    => $copies
    };
    my $monitor = $box->write_config->monitor;
    $_->sql('STOP SLAVE IO_THREAD') for $far, $near;
    insert_rows($primary->sql('FLUSH LOCAL BINARY LOGS'), 10) for 1, 2;
    my $end = $primary->binlog_position;
    wait_until 'it has all', sub { -s $copies->child($end->{file}) == $end->{pos} };
    like $box->regent('check')->stdout, qr/\A(?!.*\[binlog1\]).*Partition:/s, 'check accepts it';
    $primary->host->stop_sshd;
    $primary->crash;
    like $box->await_operation('failover')->{extracts}[0]{source}, qr/binlog server/, 'it is the source';
    is_intact($box, primaries => [$near], replicas => [$far], rows => 20);
    end_process($copier);
};

subtest 'a rolling upgrade: an 8.0 primary with the old semi-sync plugins, and 8.4 replicas' => sub {
    my %old = (
        software    => '8.0',
        plugin_load => '"semisync_master.so;semisync_slave.so"',
        map({ $_ => undef }
            qw(rpl_semi_sync_slave_enabled rpl_semi_sync_master_timeout rpl_semi_sync_master_wait_point))
    );
    my $box = sandbox(
        software => '8.4',
        gtid     => 1,
        semisync => 1,
        size     => 4,
        sections => { server3 => { candidate_master => 1 } },
        each     => { server1 => { software         => '8.0' }, server2 => \%old },
        ackers   => 2
    );
    my ($primary, $same, $newer, $other) = $box->databases;
    my $monitor = $box->monitor;
    my $writer  = $box->writer;
    $writer->await_acks(10);
    $primary->crash;
    like $box->await_operation('failover')->{passed_over}{$newer}, qr/older replicas cannot follow/,
        'a newer server is not promoted above an older one';
    is $same->dbh->selectrow_array('SELECT @@rpl_semi_sync_master_timeout'), 1_000_000_000,
        'semi-sync carries over, whatever its names';
    $writer->await_acks(10, $same);
    is $box->regent('switch', '--yes', '--to', "$newer")->exit_code, 0, 'unless it is asked for';
    is_intact($box, writer => $writer, primaries => [$primary, $same, $newer], replicas => [$same, $other]);
};

subtest 'IPv6, and another address for SSH than for replication' => sub {
    needs('IPv6 on loopback', scalar IO::Socket::IP->new(LocalHost => '::1', Listen => 1));
    my $box = sandbox(
        ip       => '::1',
        ssh_ip   => '127.0.0.1',
        sections => { map { ("server$_" => { ssh_host => '127.0.0.1' }) } 1 .. 3 }
    );
    my ($primary, $winner, $other) = $box->databases;
    my $monitor = $box->monitor;
    $_->sql('STOP SLAVE IO_THREAD') for $winner, $other;
    insert_rows($primary, 5)->crash;
    is $box->await_operation('failover')->{verdict}{name}, 'lossless', 'lossless';
    is_intact($box, primaries => [$winner], replicas => [$other], rows => 5);
};

subtest 'a member of Group Replication is refused' => sub {
    my $box = sandbox(
        software => '8.4',
        gtid     => 1,
        size     => 2,
        ssh      => 0,
        each     => {
            server2 => {
                plugin_load_add                       => 'group_replication.so',
                loose_group_replication_start_on_boot => 'OFF',
                loose_group_replication_group_name    => 'a' x 8 . '-aaaa' x 3 . '-' . 'a' x 12
            }
        }
    );
    like $box->regent('check')->stdout,           qr/error .*belongs to Group Replication/, 'by check';
    like $box->regent('switch', '--yes')->stdout, qr/belongs to Group Replication/,         'and by switch';
    is_intact($box, primaries => [($box->databases)[0]], replicas => [($box->databases)[1]]);
};

done_testing;
