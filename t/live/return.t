#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

use lib 't/lib';
use Test::More;
use Regent::Test;

for my $case ([software => 'mariadb'], [software => '8.4', gtid => 1], in_full([software => '8.0'])) {
    subtest "a crashed primary that comes back writable is demoted, and rejoined (@$case)" => sub {
        my $box = sandbox(@$case, boots_writable => 1);
        my ($primary, $winner, $other) = $box->databases;
        $_->sql('SET GLOBAL read_only = 1') for $winner, $other;
        like $box->regent('check')->stdout, qr/\Q$primary\E: it may start writable/, 'check warns';
        my $monitor = $box->monitor;
        insert_rows($primary, 10);
        $box->await_replicas($primary, $winner, $other);
        $primary->crash;
        $box->await_operation('failover');
        insert_rows($winner, 10);
        $primary->start;
        $monitor->await_output(qr/is back, writable, and was demoted/);
        is $box->await_operation('rejoin')->{outcome}, 'done', 'rejoined';
        is_intact($box, primaries => [$winner], replicas => [$primary, $other], rows => 20);
        like $box->regent('rejoin', "$winner", '--yes')->output, qr/is the primary/,
            'the current primary is never rejoined';
    };
}

for my $case ([software => 'mariadb', gtid => 1], in_full([software => '8.0'])) {
    subtest "one that has extra transactions stays fenced (@$case)" => sub {
        my $box = sandbox(@$case);
        my ($primary, $winner, $other) = $box->databases;
        my $monitor = $box->monitor;
        $_->sql('STOP SLAVE IO_THREAD') for $winner, $other;
        $primary->host->stop_sshd;
        insert_rows($primary, 3);
        $primary->crash;
        like $box->await_operation('failover')->{verdict}{name}, qr/\A(?:unknown|lost)\z/, 'the verdict claims nothing';
        $primary->host->start_sshd;
        $primary->start;
        $monitor->await_output(qr/stays fenced: it has .*Its 3 extra transactions are saved in/);
        ok !$primary->replication && !$primary->is_writable, 'it is read-only and no replica';
        is $box->regent('rejoin', 'server1', '--yes')->exit_code, 1, 'also when asked';
        is(($box->history('failover'))[0]{verdict}{name}, 'lost', 'the history says what was lost');
    };
}

for my $case ([software => '8.4', gtid => 1], in_full([software => 'mariadb', gtid => 1])) {
    subtest "commits that wait for an ack on a deposed primary never succeed (@$case)" => sub {
        my $box = sandbox(@$case, semisync => 1);
        my ($primary, @replicas) = $box->databases;
        my $monitor = $box->write_config(failure_timeout => 2)->monitor;
        my $writer  = Regent::Test::Writer->start($box->directory, [([$primary]) x 4]);
        $writer->await_acks(10);
        $_->sql('STOP SLAVE IO_THREAD') for @replicas;
        wait_until 'all writers wait', sub {
            4 == $primary->value(
                q{SELECT COUNT(*) FROM information_schema.processlist WHERE user = 'app' AND time >= 1});
        };
        $primary->host->stop_sshd;
        $primary->freeze;
        my $record = $box->await_operation('failover');
        is $record->{fences}[0]{name}, 'ackers_frozen', 'it is fenced by its ackers';
        $primary->thaw;
        $monitor->await_output(qr/is back, writable, and was demoted/);
        is scalar($writer->stop->missing_on($box->database($record->{winner}))), 0,
            'no client was told of a write that the new primary lacks';
        ok !$primary->is_writable, 'it is read-only';
    };
}

for my $case ([software => 'mariadb'], in_full([software => '8.0', workers => 4])) {
    subtest "a replica without GTIDs that was down during a switch is moved up (@$case)" => sub {
        my $box = sandbox(@$case);
        my ($old, $new, $absent) = $box->databases;
        my $monitor = $box->monitor;
        $absent->shut_down;
        my $writer = $box->writer;
        $writer->await_acks(10);
        is $box->regent('switch', '--yes')->exit_code, 10, 'the switch leaves it behind';
        $box->regent('pause');
        $writer->await_acks(10, $new);
        my $passed = $old->binlog_position->{pos};
        $absent->start;
        wait_until 'it has read past the switch', sub { $absent->replication->{Exec_Master_Log_Pos} >= $passed };
        $box->regent('resume');
        wait_until 'it follows the new primary', sub { $absent->follows($new) };
        is_intact($box, writer => $writer, primaries => [$old, $new], replicas => [$old, $absent]);
    };
}

subtest 'a replica that restarted since the last round takes part in a switch' => sub {
    my $box = sandbox();
    my ($old, $new, $restarted) = $box->databases;
    my $monitor = $box->write_config(ping_interval => 600, lock_timeout => 600)->start_regent('monitor')
        ->await_output(qr/watching/);
    $restarted->shut_down->start;
    $box->await_replicas($old, $restarted);
    is $box->regent('switch', '--yes', '--to', "$new")->exit_code, 0, 'nobody is left behind';
    insert_rows($new, 3);
    is_intact($box, primaries => [$new], replicas => [$old, $restarted], rows => 3);
};

subtest 'a replica that an undone failover left parked is put back' => sub {
    my $box = sandbox(size => 2);
    my ($primary, $replica) = $box->databases;
    $box->monitor->stop;
    $replica->sql('STOP SLAVE', q{CHANGE MASTER TO MASTER_USER = 'regent_feed_parked'}, 'START SLAVE');
    insert_rows($primary, 3);
    my $monitor = $box->monitor->await_output(qr/follows \Q$primary\E again/);
    is_intact($box, primaries => [$primary], replicas => [$replica], rows => 3);
};

subtest 'a semi-sync primary is given no new acker while its voters are out of reach' => sub {
    my $box = sandbox(gtid => 1, semisync => 1);
    my ($primary, $winner, $other) = $box->databases;
    my $monitor = $box->monitor;
    $primary->crash;
    $box->await_operation('failover');
    $other->crash;
    $monitor->await_output(qr/\Q$other\E cannot be reached/);
    $primary->start;
    $monitor->await_output(qr/\Q$primary\E is not attached/);
    ok !$primary->replication, 'the returned server waits';
    $other->start;
    is_intact($box, primaries => [$winner], replicas => [$primary, $other]);
};

subtest 'in a pair, the replication password is learnt while there is a replica to tell it' => sub {
    my $box = sandbox(size => 2, gtid => 1);
    my ($primary, $winner) = $box->databases;
    my $monitor = $box->monitor;
    $primary->crash;
    $box->await_operation('failover');
    $primary->start;
    is_intact($box, primaries => [$winner], replicas => [$primary]);
};

subtest 'a MariaDB primary whose recovery cut its binlog fetches its own transactions back' => sub {
    my $box = sandbox(gtid => 1, semisync => 1);
    my ($primary, $winner, $other) = $box->databases;
    my $monitor = $box->monitor;
    $_->sql('STOP SLAVE IO_THREAD') for $winner, $other;
    my $writer = Regent::Test::Writer->start($box->directory, [[$primary]]);
    wait_until 'the commit waits', sub {
        $primary->value(q{SELECT COUNT(*) FROM information_schema.processlist WHERE state LIKE '%semi-sync%ACK%'});
    };
    $primary->crash;
    $writer->stop;
    $box->await_operation('failover');
    is $winner->value('SELECT COUNT(*) FROM app.writes'), 1, 'the waiting commit was rescued';
    $primary->start(init_rpl_role => 'SLAVE');
    like $primary->directory->child('error.log')->slurp, qr/truncated binlog/i, 'and the old primary dropped it';
    is $box->await_operation('rejoin')->{outcome}, 'done', 'rejoined';
    is $primary->value('SELECT @@server_id'),      1,      'with its own id';
    is_intact($box, primaries => [$winner], replicas => [$primary, $other]);
};

subtest 'within failover_grace, a restart in place is reopened, with its semi-sync' => sub {
    my $box = sandbox(
        software       => '8.4',
        gtid           => 1,
        semisync       => 1,
        boots_writable => 1,
        settings       => { failover_grace => 120, boot_read_only => 1 }
    );
    my ($primary, @replicas) = $box->databases;
    $_->sql('SET GLOBAL read_only = 1') for @replicas;
    my $monitor = $box->monitor;
    wait_until 'read-only is persisted', sub { keys $box->memory->{persisted}->%* == 3 };
    my $writer = $box->writer;
    $writer->await_acks(10);
    $primary->crash;
    $primary->start;
    is $box->await_operation('reopen')->{outcome}, 'done', 'it booted read-only, and was reopened';
    is $primary->value(q{SHOW STATUS LIKE 'Rpl_semi_sync_master_status'}), 'ON', 'semi-sync is on again';
    is_intact($box, writer => $writer, primaries => [$primary], replicas => \@replicas);

    $box->write_config(boot_read_only => 0);
    $monitor->signal('HUP');
    ok wait_until('it is taken away',
        sub { !$primary->value('SELECT COUNT(*) FROM performance_schema.persisted_variables') }),
        'boot_read_only=0 undoes it';
};

subtest 'a primary that restarts with a shorter binlog is not reopened' => sub {
    my $box = sandbox(settings => { failover_grace => 120 });
    my ($primary, $winner, $other) = $box->databases;
    my $monitor = $box->monitor;
    my $cut     = $primary->binlog_position;
    insert_rows($primary, 10);
    $box->await_replicas($primary, $winner, $other);
    $primary->value('SELECT SLEEP(1)');    # a restart is told by a start time in whole seconds
    $primary->crash;
    truncate $primary->datadir->child($cut->{file}), $cut->{pos};
    $primary->start;
    my $record = $box->await_operation('failover');
    is $record->{diagnosis}{name}, 'rewound', 'it is diagnosed as rewound';
    ok !$primary->is_writable, 'and stays closed';
    is_intact($box, primaries => [$winner], replicas => [$other], rows => 10);
};

subtest 'the primary and an acker vanish together' => sub {
    my $box = sandbox(semisync => 1, gtid => 1, size => 4);
    my ($primary, $acker, $winner, $other) = $box->databases;
    my $monitor = $box->monitor;
    $monitor->signal('STOP');
    $_->host->stop_sshd, $_->crash for $acker, $primary;
    $monitor->signal('CONT')->await_output(qr/no failover .*\Q$acker\E is missing.*--accept-loss/);
    is $box->regent('failover', '--yes')->exit_code, 1, 'refused by hand too';
    is $box->regent('failover', '--dry-run', '--accept-loss')->exit_code, 0, 'unless the loss is accepted';

    $box->sections->{server2} = { ignore_fail => 1 };
    $box->write_config;
    $monitor->signal('HUP');
    is $box->await_operation('failover')->{verdict}{name}, 'unknown', 'with ignore_fail it goes on, and claims nothing';
    is_intact($box, primaries => [$winner], replicas => [$other]);
};

subtest 'in a pair, semi-sync is lowered, and restored when the old primary is back' => sub {
    my $box = sandbox(semisync => 1, gtid => 1, size => 2);
    my ($primary, $winner) = $box->databases;
    my $monitor = $box->write_config(repl_password => $box->repl_password)->monitor;
    my $writer  = $box->writer;
    $writer->await_acks(10);
    $primary->crash;
    is $box->await_operation('failover')->{exit}, 10, 'it needs attention';
    $writer->await_acks(10, $winner);
    $primary->start;
    $monitor->await_output(qr/waits for 1 of its replicas again/);
    is_intact($box, writer => $writer, primaries => [$primary, $winner], replicas => [$primary]);
    cmp_ok $winner->value(q{SHOW STATUS LIKE 'Rpl_semi_sync_master_yes_tx'}), '>', 0, 'commits are acknowledged again';
};

subtest 'max_loss stops the promotion of replicas that stopped long ago' => sub {
    my $box = sandbox(settings => { max_loss => 1 });
    my ($primary, $winner, $other) = $box->databases;
    my $monitor = $box->monitor;
    $_->sql('STOP SLAVE IO_THREAD') for $winner, $other;
    insert_rows($primary, 5);
    $primary->value('SELECT SLEEP(3)');
    $primary->host->stop_sshd;
    $primary->crash;
    $monitor->await_output(qr/no failover .*max_loss/);
    my $record = $box->regent('failover', '--yes', '--accept-loss', '--json')->json;
    is $record->{exit},          10,     '--accept-loss goes on';
    is $record->{verdict}{name}, 'lost', 'and says so';
};

done_testing;
