#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

# No dead end: from each state in which Regent refuses or waits, the command that it names is run.

use lib 't/lib';
use Test::More;
use Regent::Test;
use Regent::Test::Case;
use Regent::Test::Rewind 'await_full_strength';

sub blocker ($box, $code) {
    my $text = sub {
        (map { $_->{text} } grep { $_->{code} eq $code } status_of($box)->{blockers}->@*)[0];
    };
    return wait_until "status shows $code", $text;
}

sub refusal ($monitor) { return ($monitor->await_output(qr/no failover .*\n/)->output =~ /(no failover .*)/g)[-1] }

sub has_new_primary ($box, @survivors) {
    my $winner = await_writable(@survivors);
    return is_intact($box, primaries => [$winner], replicas => [grep { $_ ne $winner } @survivors], rows => 5);
}

scenario 'paused, and then in the cooldown' => sub {
    my ($box, $monitor, $primary, @replicas) = watched_cluster();
    $box->regent('pause');
    $primary->crash;
    obey($box, blocker($box, 'paused'));
    my $winner = await_writable(@replicas);
    $primary->start;
    $box->await_operation('rejoin');
    await_rounds($winner, 3);
    $winner->crash;
    obey($box, blocker($box, 'cooldown'));
    has_new_primary($box, $box->others($winner));
};

scenario 'too few voters' => sub {
    my ($box, $monitor, $primary, $gone, $survivor) = watched_cluster();
    lose_host($_) for $gone, $primary;
    obey($box, blocker($box, 'no_quorum'));
    has_new_primary($box, $survivor);
};

scenario 'a missing acker' => sub {
    my ($box, $monitor, $primary, $gone, @survivors) = watched_cluster(size => 4, semisync => 1);
    $monitor->signal('STOP');
    lose_host($_) for $gone, $primary;
    obey($box, refusal($monitor->signal('CONT')));
    has_new_primary($box, @survivors);
};

scenario 'more loss than max_loss' => sub {
    my ($box, $monitor, $primary, @replicas) = watched_cluster(settings => { max_loss => 0.2 });
    $_->sql('STOP SLAVE IO_THREAD') for @replicas;
    await_rounds(insert_rows($primary, 1), 10);
    lose_host($primary);
    obey($box, $monitor->await_output(qr/\(max_loss\).*\n/)->output =~ s/.*max_loss//sr);
    has_new_primary($box, @replicas);
};

scenario 'no candidate' => sub {
    my ($box, $monitor, $primary, $replica) = watched_cluster(size => 2, sections => { server2 => { no_master => 1 } });
    $primary->crash;
    my $advice = blocker($box, 'no_candidate');
    $monitor->stop;
    $primary->start;
    obey($box, $advice, 'reopen');
    is_intact($box, primaries => [insert_rows($primary, 1)], replicas => [$replica], rows => 6);
};

scenario 'no server shows which is the primary' => sub {
    my $box = cluster(size => 2, gtid => 1);
    my ($first, $second) = $box->databases;
    $second->sql('STOP SLAVE', 'RESET SLAVE ALL');
    $first->sql('SET GLOBAL read_only = 1');
    obey($box, blocker($box, 'no_primary') =~ s/SERVER/$first/r);
    is_deeply [map { $_->is_writable ? 1 : 0 } $first, $second], [1, 0], 'the one that was named is open';
    like $box->regent('reopen', "$second", '--yes')->output, qr/the primary is \Q$first\E|is writable/,
        'and no second one is opened';
    ok !$second->is_writable, 'it stays read-only';
};

scenario 'reopen does not pass over a replica that has more' => sub {
    my ($box, $monitor, $primary, @replicas) = watched_cluster();
    my $end = $primary->binlog_position;
    $box->await_replicas(insert_rows($primary, 1), @replicas);
    $monitor->stop;
    $primary->crash;
    $primary->cut_binlog($end)->start;
    my $reopen = $box->regent('reopen', '--yes');
    is $reopen->exit_code, 1, 'it is refused';
    obey($box, $reopen->output);
    ok !$primary->is_writable, 'the primary stays closed';
    is await_writable(@replicas)->value('SELECT COUNT(*) FROM app.writes'), 6, 'and its successor has every row';
};

for my $software ('mariadb', in_full('8.4')) {
    scenario "$software: a primary that has lost its ackers" => sub {
        my ($box, $monitor, $primary, $acker, $spare) = watched_cluster(
            software => $software,
            semisync => 1,
            ackers   => 1,
            each     => { server3         => { rpl_semi_sync_slave_enabled => 0 } },
            settings => { failure_timeout => 1 }
        );
        my $writer = $box->writer(2, timeout => 60);
        $writer->await_acks(5);
        $acker->crash;
        $monitor->await_output(qr/\Q$spare\E was connected anew, as an acker/);
        ok $writer->await_acks(5), 'it is given another';
        my $status = $spare->replication;
        ok $status->{Auto_Position} // $status->{Using_Gtid} eq 'Slave_Pos', 'which still follows by GTID';

        $spare->crash;
        my $advice = blocker($box, 'stalled');
        is status_of($box)->{servers}[0]{state}, 'stalled', 'with none left it is shown as stalled';
        obey($box, $advice, 'reopen');
        ok $writer->await_acks(5), 'it commits again';

        $_->start for $acker, $spare;
        $monitor->await_output(qr/waits for 1 of its replicas again/);
        is_intact($box, writer => $writer, primaries => [$primary], replicas => [$acker, $spare]);
    };

    scenario "$software: an acker that a person has stopped is left so, until it is named" => sub {
        my ($box, $monitor, $primary, $acker) =
            watched_cluster(software => $software, size => 2, semisync => 1, settings => { failure_timeout => 1 });
        $acker->sql('STOP SLAVE');
        my $writer = $box->writer(2, timeout => 60);
        $monitor->await_output(qr/stalled/);
        await_rounds($acker);
        ok !$acker->follows($primary), 'that may be the start of a promotion by hand';
        obey($box, blocker($box, 'stalled') =~ s/SERVER/$acker/r);
        is_intact($box, writer => $writer, primaries => [$primary], replicas => [$acker]);
    };

    scenario "$software: a clean stop starts no cooldown" => sub {
        my ($box, $monitor, $primary, @replicas) = watched_cluster(software => $software);
        $primary->shut_down;
        my $winner = $box->database($box->await_operation('failover')->{winner});
        $primary->start;
        await_full_strength($box);
        $winner->crash;
        has_new_primary($box, $box->others($winner));
        $box->await_operation('failover', 2);
        ok blocker($box, 'cooldown'), 'a crash does';
    };
}

my %DAMAGE = (
    gone => sub ($datadir, $file) {
        $datadir->child($file)->remove;
        $datadir->child('relay.index')->edit(sub { s/^.*\Q$file\E\n//m });
    },
    torn => sub ($datadir, $file) {
        $datadir->child($file)->edit_raw(sub { substr $_, -300, 200, "\0" x 200 });
    },
);
for my $damage ('torn', in_full('gone')) {
    scenario "8.4: a relay log that is $damage is fetched again" => sub {
        my ($box, $monitor, $primary, $replica) = watched_cluster(software => '8.4', size => 2, workers => 2);
        $monitor->signal('STOP');
        $replica->sql('STOP SLAVE SQL_THREAD');
        insert_rows($primary, 5);
        wait_until 'it has received them', sub { $replica->has_reached($primary, 'received') };
        my $file = $replica->replication->{Relay_Log_File};
        $replica->crash;
        $DAMAGE{$damage}->($replica->datadir, $file);
        $replica->start;
        $monitor->signal('CONT');
        is_intact($box, primaries => [insert_rows($primary, 1)], replicas => [$replica], rows => 11);
    };
}

scenario 'an acker that cannot connect' => sub {
    my ($box, $monitor, $primary, $acker) =
        watched_cluster(size => 2, semisync => 1, settings => { failure_timeout => 1 });
    $acker->sql('STOP SLAVE', q{CHANGE MASTER TO MASTER_PASSWORD = 'wrong'}, 'START SLAVE');
    my $writer = $box->writer(1, timeout => 60);
    obey($box, blocker($box, 'stalled'), 'reopen');
    ok $writer->await_acks(5), 'the primary commits again';
};

scenario 'a failover that waits says on what, and can be aborted' => sub {
    my ($box, $monitor, $primary, $replica) = watched_cluster(size => 2);
    my $backup = $replica->session;
    $backup->do('FLUSH TABLES WITH READ LOCK');
    insert_rows($primary, 1)->crash;
    $monitor->await_output(qr/failover .* waits for .*'regent abort'.*\n/);
    like $box->regent('status')->stdout, qr/^Running: .*waits for \Q$replica\E/m, 'status shows it';
    obey($box, $box->regent('switch', '--yes')->output);
    like $box->await_operation('failover')->{error}, qr/aborted/, 'it has ended';
    ok !$replica->is_writable, 'and nothing is promoted';

    $backup->disconnect;
    obey($box, blocker($box, 'paused'));
    is await_writable($replica)->value('SELECT COUNT(*) FROM app.writes'), 6, 'afterwards the failover loses nothing';
};

scenario 'a switch in a command of its own is aborted' => sub {
    my $box = cluster(gtid => 1, size => 2);
    my ($primary, $replica) = $box->databases;
    $box->write_config(
        repl_password => $box->repl_password,
        $box->hook(master_ip_online_change_script => 'case "$*" in *=stop*) exec sleep 100;; esac')
    );
    my $switch = $box->start_regent('switch', '--yes');
    wait_until 'the hook runs', sub { scalar $box->hook_calls };
    obey($box, $box->regent('pause')->output);
    is $switch->exit_code, 1, 'the switch is undone';
    is_intact($box, primaries => [insert_rows($primary, 1)], replicas => [$replica], rows => 1);
};

scenario 'an unfinished switch is undone, or given up' => sub {
    my $box = cluster(gtid => 1);
    my ($primary, @replicas) = $box->databases;
    $box->regent('switch', '--yes', { fault => 'KILL,block' });
    obey($box, blocker($box, 'unfinished'));
    is_intact($box, primaries => [insert_rows($primary, 1)], replicas => \@replicas, rows => 1);

    $box->regent('switch', '--yes', { fault => 'KILL,block' });
    $_->crash for $box->databases;
    like obey($box, blocker($box, 'unfinished'))->output, qr/given up/, 'with no server in reach, it is given up';
    $_->start for $box->databases;
    obey($box, blocker($box, 'closed'));
    obey($box, blocker($box, 'paused'));
    is_intact($box, primaries => [insert_rows($primary, 1)], replicas => \@replicas, rows => 2);
};

scenario 'a deposed primary that is not rejoined by itself' => sub {
    my ($box, $monitor, $primary, @replicas) = watched_cluster(settings => { auto_rejoin => 0 });
    $primary->crash;
    my $winner = $box->database($box->await_operation('failover')->{winner});
    $primary->start;
    obey($box, join ' ', status_of($box)->{servers}[0]{notes}->@*);
    is_intact($box, primaries => [$winner], replicas => [$box->others($winner)], rows => 5);
};

scenario 'a MariaDB server that is attached by hand, under its seal' => sub {
    my ($box, $monitor, $old) = watched_cluster(gtid => 1, settings => { auto_rejoin => 0 });
    $old->crash;
    my $winner = $box->database($box->await_operation('failover')->{winner});
    $old->start;
    $monitor->await_output(qr/deposed primary \S+ is back/);
    await_rounds($winner, 3);
    $box->attach($old->sql('SET GLOBAL gtid_slave_pos = @@gtid_binlog_pos'), $winner);
    insert_rows($winner, 5);
    is $box->await_operation('rejoin')->{outcome}, 'done', 'the seal is lifted, and its applier started';
    is_intact($box, primaries => [$winner], replicas => [$box->others($winner)], rows => 10);
};

scenario 'a rejoin of stopped MariaDB replicas ends a stall, and leaves them their GTIDs' => sub {
    my ($box, $monitor, $primary, @replicas) = watched_cluster(semisync => 1, settings => { failure_timeout => 1 });
    my $writer = $box->writer(2, pause => 0.01);
    $writer->await_acks(5);
    $_->sql('STOP SLAVE') for @replicas;
    $monitor->await_output(qr/stalled/);
    obey($box, status_of($box)->{summary}{reason}, qr/rejoin/);
    $writer->await_acks(5);
    is $box->regent('rejoin', $replicas[1], '--yes')->exit_code, 0,           'the other is rejoined too';
    is $_->replication->{Using_Gtid},                            'Slave_Pos', "$_ uses GTIDs" for @replicas;
    is_intact($box, writer => $writer, primaries => [$primary], replicas => \@replicas);
};

done_testing;
