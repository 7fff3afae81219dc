#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

use lib 't/lib';
use Test::More;
use Regent::Test;

subtest 'commits that no replica received are rescued, with GTIDs too; the monitor watches on' => sub {
    my $box = sandbox(gtid => 1);
    my ($primary, @replicas) = $box->databases;
    my $monitor = $box->monitor;
    is $box->regent('status')->exit_code, 0, 'status exits 0 under a monitor';
    $_->sql('STOP SLAVE IO_THREAD') for @replicas;
    insert_rows($primary, 30);
    $primary->crash;

    my $record = $box->await_operation('failover');
    is $record->{verdict}{name},             'lossless', 'lossless';
    is $record->{extracts}[0]{transactions}, 30,         'the tail was rescued';
    is_intact($box, primaries => [$replicas[0]], replicas => [$replicas[1]], rows => 30);

    $monitor->await_output(qr/watching \Q$replicas[0]/);
    $replicas[0]->crash;
    $monitor->await_output(qr/no failover of \Q$replicas[0]\E: .*failover_cooldown/);
    ok !$replicas[1]->is_writable, 'the cooldown stops a chain of failovers';
    like $box->regent('status')->stdout, qr/Blocked: .*cooldown/, 'and status says so';
    is $box->regent('resume')->exit_code, 0, 'resume ends it';
    $box->await_operation(failover => 2);
    is_intact($box, primaries => [$replicas[1]], replicas => [], rows => 30);
    like $box->regent('history', 'last')->stdout, qr/Timeline:.*open.*Verdict: +lossless/s,
        'history shows the steps and the verdict';
};

subtest 'a backlog is applied before the promotion, with progress shown' => sub {
    my $box = sandbox();
    my ($primary, @replicas) = $box->databases;
    my $monitor  = $box->monitor;
    my @blockers = map { $_->session } @replicas;
    $_->do('FLUSH TABLES WITH READ LOCK') for @blockers;
    insert_rows($primary, 500);
    wait_until 'all is received', sub {
        2 == grep { $_->has_reached($primary, 'received') } @replicas;
    };
    $primary->crash;
    $monitor->await_output(qr/has applied up to/);
    ok !$replicas[0]->is_writable, 'the winner stays closed meanwhile';
    $_->disconnect for @blockers;
    $box->await_operation('failover');
    is_intact($box, primaries => [$replicas[0]], replicas => [$replicas[1]], rows => 500);
};

for my $ssh (1, 0) {
    subtest "one replica has applied most, the other has received most, with both threads stopped (ssh=$ssh)" => sub {
        my $box = sandbox(gtid => 1, ssh => $ssh, sections => { server2 => { candidate_master => 1 } });
        my ($primary, $applied, $received) = $box->databases;
        my $monitor = $box->monitor;
        $received->sql('STOP SLAVE SQL_THREAD');
        insert_rows($primary, 20);
        $box->await_replicas($primary, $applied);
        $applied->sql('STOP SLAVE IO_THREAD');
        insert_rows($primary, 20);
        wait_until 'all is received', sub { $received->has_reached($primary, 'received') };
        $received->sql('STOP SLAVE');
        $primary->host->stop_sshd;
        $primary->crash;

        # With no SSH and no receiver running, there is no second observer, so it takes an operator.
        if   ($ssh) { $box->await_operation('failover') }
        else        { is $box->regent('failover', '--yes')->exit_code, 10, 'done, unfenced' }
        is(($box->history)[0]{winner}, "$applied", 'the preferred candidate wins');
        is_intact($box, primaries => [$applied], replicas => [$received], rows => 40);
        is $received->replication->{Using_Gtid}, 'Slave_Pos', 'the replica still uses GTIDs';
    };
}

subtest q{the winner's own relay log survives, though both its threads were stopped} => sub {
    my $box = sandbox(gtid => 1, size => 2, workers => 4);
    my ($primary, $winner) = $box->databases;
    my $monitor = $box->monitor;
    $winner->sql('STOP SLAVE SQL_THREAD');
    $primary->sql(q{INSERT INTO app.writes SELECT seq, 'first, and slow' FROM app.seq_1_to_50000});
    insert_rows($primary, 200);
    wait_until 'all is received', sub { $winner->has_reached($primary, 'received') };
    $winner->sql('STOP SLAVE');
    $primary->host->stop_sshd;
    $primary->crash;
    $box->await_operation('failover');
    is_intact($box, primaries => [$winner], replicas => [], rows => 200);
};

for my $fault (undef, 'KILL,collect') {
    subtest 'a large difference is applied in haste, and the settings come back'
        . ($fault ? ', also if the manager dies' : '') => sub {
        my $box = sandbox(size => 2);
        my ($primary, $winner) = $box->databases;
        my $monitor  = $box->monitor(fault => $fault);
        my $settings = sub {
            $winner->value(
                q{SELECT CONCAT_WS(' ', @@sync_binlog, @@innodb_flush_log_at_trx_commit, @@slave_parallel_threads)});
        };
        my $brake = $winner->sql('STOP SLAVE IO_THREAD')->session;
        $brake->do('LOCK TABLES app.writes READ');
        $primary->sql(map { "INSERT INTO app.writes VALUES (-$_, REPEAT('x', 50000))" } 1 .. 400)->crash;
        $fault ? $monitor->finish : wait_until 'it is hastened', sub { $settings->() eq '0 2 4' };
        isnt $settings->(), '1 1 0', 'the winner is hastened';
        $brake->disconnect;
        $monitor = $box->start_regent('monitor') if $fault;
        is $box->await_operation('failover')->{verdict}{name}, 'lossless', 'lossless';
        is $settings->(),                                      '1 1 0',    'its settings are as before';
        is_intact($box, primaries => [$winner], replicas => [], rows => 400);
        };
}

subtest q{the old primary's host goes while its binlog is being fed} => sub {
    my $box = sandbox(sections => { server2 => { candidate_master => 1 } }, settings => { max_loss => 'off' });
    my ($primary, $winner, $other) = $box->databases;
    my $monitor = $box->monitor;
    $_->sql('STOP SLAVE IO_THREAD') for $winner, $other;
    $primary->sql(map { "INSERT INTO app.writes VALUES (-$_, REPEAT('x', 200000))" } 1 .. 500)->crash;
    wait_until 'the feed has begun', sub { $winner->value('SELECT COUNT(*) FROM app.writes') };
    $primary->host->stop_sshd;
    my $record = $box->await_operation('failover');
    is $record->{verdict}{name} eq 'lossless', $winner->value('SELECT COUNT(*) FROM app.writes') == 500,
        'the verdict is true';
    is_intact($box, primaries => [$winner], replicas => $record->{attached}->@* ? [$other] : []);
};

my %damage = (
    purged => sub ($donor, $first) { unlink $first },
    holed  => sub ($donor, $first) {
        $first->edit_raw(sub { substr $_, 2000, 1, ~substr $_, 2000, 1 });
    },
);
for my $how (sort keys %damage) {
    subtest "the donor's relay logs are $how" => sub {
        my $box = sandbox(
            sections => { server3 => { candidate_master => 1 } },
            each     => { server2 => { relay_log_purge  => 1 } }
        );
        my ($primary, $donor, $candidate) = $box->databases;
        like $box->regent('check')->stdout, qr/warning +\Q$donor\E: it purges its relay logs/, 'check warns';
        $donor->sql('SET GLOBAL relay_log_purge = 0');
        my $monitor = $box->monitor;
        $candidate->sql('STOP SLAVE IO_THREAD');
        insert_rows($primary, 20);
        $box->await_replicas($primary, $donor);
        my $first = $donor->datadir->child($donor->replication->{Relay_Log_File});
        $primary->sql('FLUSH BINARY LOGS');
        insert_rows($primary, 20);
        $box->await_replicas($primary, $donor);
        $damage{$how}->($donor, $first);
        $primary->host->stop_sshd;
        $primary->crash;

        my $record = $box->await_operation('failover');
        is $record->{winner}, "$donor", 'the most advanced replica is promoted';
        is $record->{exit},   10,       'with exit code 10';
        like join(' ', $record->{notes}->@*), qr/\Q$candidate\E is left behind/, 'the other is named';
        ok !$candidate->follows($donor), 'and is not attached across the gap';
        is_intact($box, primaries => [$donor], replicas => [], rows => 40);

        $primary->host->start_sshd;
        is_intact($box, primaries => [$donor], replicas => [$candidate], rows => 40);
    };
}

subtest 'the manager starts after the crash, with no saved state' => sub {
    my $box = sandbox();
    my ($primary, @replicas) = $box->databases;
    $box->write_config(master_binlog_dir => $primary->datadir);
    $replicas[0]->sql('STOP SLAVE IO_THREAD');
    insert_rows($primary, 10);
    $box->await_replicas($primary, $replicas[1]);
    $replicas[1]->sql('STOP SLAVE IO_THREAD');
    insert_rows($primary, 10);
    $primary->crash;
    my $monitor = $box->start_regent('monitor');
    is $box->await_operation('failover')->{winner}, "$replicas[1]", 'the most advanced replica wins';
    is_intact($box, primaries => [$replicas[1]], replicas => [$replicas[0]], rows => 20);
};

my %trouble = (
    'is dead'              => sub ($primary, $replica) { $replica->crash },
    'hangs'                => sub ($primary, $replica) { $replica->freeze },
    'has an applier error' => sub ($primary, $replica) {
        $replica->local_sql('INSERT INTO app.writes VALUES (0, NULL)');
        $primary->sql('INSERT INTO app.writes VALUES (0, NULL)');
        wait_until 'the applier has failed', sub { $replica->replication->{Last_SQL_Errno} };
    },
);
for my $what (sort keys %trouble) {
    subtest "the primary crashes while a replica $what" => sub {
        my $box = sandbox(sections => { server2 => { candidate_master => 1 } });
        my ($primary, $broken, $healthy) = $box->databases;
        my $monitor = $box->monitor;
        my $writer  = Regent::Test::Writer->start($box->directory, [[$primary, $healthy]]);
        $trouble{$what}->($primary, $broken);
        $writer->await_acks(10);
        $primary->crash;
        my $record = $box->await_operation('failover');
        is $record->{exit}, 10, 'the failover goes on, and needs attention';
        like $record->{notes}[0], qr/\Q$broken\E is left behind/, 'the replica is named';
        is_intact($box, writer => $writer, primaries => [$primary, $healthy], replicas => []);

              $what eq 'is dead' ? $broken->start
            : $what eq 'hangs'   ? $broken->thaw
            :                      $broken->local_sql('DELETE FROM app.writes WHERE id = 0', 'START SLAVE SQL_THREAD');
        is_intact($box, primaries => [$healthy], replicas => [$broken]);
    };
}

subtest 'by hand' => sub {
    my $box = sandbox(sections => { server2 => { no_master => 1 } }, size => 4);
    my ($primary, $barred, @eligible) = $box->databases;
    like $box->regent('failover', '--yes')->stderr, qr/is not dead.*regent switch/, 'a live primary is refused';
    is $box->regent('status')->exit_code, 1, 'status exits 1 without a monitor';
    $box->write_config(master_binlog_dir => $primary->datadir);
    insert_rows($primary, 5);
    $box->await_replicas($primary, $barred, @eligible);
    $primary->crash;

    my $plan = $box->regent('failover', '--dry-run', '--json')->json;
    is $plan->{winner},               "$eligible[0]",                      '--dry-run names the winner';
    is $plan->{passed_over}{$barred}, 'it has no_master=1',                'and the reasons';
    is $box->regent('failover', '--yes', '--to', 'server2')->exit_code, 1, '--to does not override no_master';
    is $box->regent('failover', { input => "no\n" })->exit_code,        1, 'no means no';
    is $box->regent('failover')->exit_code,                             1, 'and so does silence';
    is $_->replication->{Slave_IO_Running}, 'Connecting',                  'nothing was touched' for $barred, @eligible;

    my $failover = $box->regent('failover', '--to', "$eligible[1]", { input => "yes\n" });
    is $failover->exit_code, 0, 'yes fails over' or diag $failover->output;
    is_intact($box, primaries => [$eligible[1]], replicas => [$barred, $eligible[0]], rows => 5);
};

subtest 'MySQL: what a catch-up relaxes is put back before writes open' => sub {
    my $box = sandbox(software => '8.4', workers => 4);
    my ($primary, $winner, $other) = $box->databases;
    my $settings = sub {
        $winner->value(
            q{SELECT CONCAT_WS(' ', @@sync_binlog, @@innodb_flush_log_at_trx_commit, @@innodb_log_writer_threads)});
    };
    $winner->sql('SET GLOBAL innodb_log_writer_threads = 1');
    my $monitor = $box->monitor(fault => 'STOP,confirm');
    $_->sql('STOP SLAVE IO_THREAD') for $other, $winner;
    insert_rows($primary, 60);
    $primary->crash;
    wait_until 'the manager is held', sub { $monitor->is_frozen };
    is $settings->(), '1 1 1', 'the settings are as they were';
    $monitor->signal('CONT');
    is_deeply $box->await_operation('failover')->{unhastened}{$winner},
        { sync_binlog => 1, innodb_flush_log_at_trx_commit => 1, innodb_log_writer_threads => 1 },
        'and were journalled';
    is_intact($box, primaries => [$winner], replicas => [$other], rows => 60);
};

done_testing;
