#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

# A position means nothing after a reset, a restore or a crash: histories are compared, and every copy counts.

use lib 't/lib';
use Test::More;
use Regent::Test;
use Regent::Test::Case;
use Regent::Test::Util 'run_or_die';

# Writes one row, and gives the number of bytes that it took in the binlog.
sub write_row ($primary, $padding = 0) {
    state $id = 1000;
    my $before = $primary->binlog_position->{pos};
    $primary->sql(sprintf q{INSERT INTO app.writes VALUES (%d, REPEAT('x', %5d))}, ++$id, $padding);
    return $primary->binlog_position->{pos} - $before;
}

# Afterwards a transaction of the new binlog ends just where the old one did, and more follow.
sub reset_binlog ($primary, $row_size) {
    my $old_end = $primary->binlog_position;
    my $room    = sub { $old_end->{pos} - $primary->binlog_position->{pos} };
    $primary->sql('RESET MASTER');
    write_row($primary) while $room->() >= 2 * $row_size;
    write_row($primary, $room->() - $row_size);
    is_deeply $primary->binlog_position, $old_end, 'a transaction ends where the replicas stand';
    write_row($primary) for 1 .. 30;
    return;
}

for my $case ([0, 'watching'], [1, 'watching'], in_full([1, 'stopped'])) {
    my ($gtid, $regent) = @$case;
    scenario "reset binlog: gtid=$gtid, Regent $regent" => sub {
        my $box = cluster(gtid => $gtid);
        my ($primary, @replicas) = $box->databases;
        my $monitor = $box->monitor;
        insert_rows($primary, 50);
        my $row_size = write_row($primary);
        $box->await_replicas($primary, @replicas);
        $_->sql('STOP SLAVE IO_THREAD') for @replicas;
        await_uptime($primary);
        await_rounds($primary, 2);

        $monitor->stop if $regent eq 'stopped';
        reset_binlog($primary, $row_size);
        await_rounds($primary) if $regent eq 'watching';
        $primary->crash;
        $monitor = $box->start_regent('monitor') if $regent eq 'stopped';
        is_refused($box, $monitor, saying => qr/no failover .*--accept-loss/, closed => \@replicas);

        $box->regent('failover', '--yes', '--accept-loss');
        my $record = is_replaced($box, $primary, \@replicas, rows => 50);
        isnt $record->{verdict}{name}, 'lossless', '--accept-loss goes on, and claims nothing';
    };
}

# A copy of the datadir as a crash would leave it now.
sub back_up ($database) {
    my $backup = $database->directory->child('backup');
    $database->sql('FLUSH LOCAL ENGINE LOGS');
    $database->freeze;
    run_or_die('cp', '-a', $database->datadir, $backup);
    $database->thaw;
    return $backup;
}

sub restore ($database, $backup) {
    $database->datadir->remove_tree({ safe => 0 });
    return $backup->move($database->datadir);
}

# Returns a function that kills the primary so that its binlog has 50 rows that its tables lack. Whether a real kill
# loses the unwritten redo log depends on the moment and the file system, so the engine's files are set back instead.
sub lax_cluster (%options) {
    my $box = cluster(gtid => 1, each => { server1 => { innodb_flush_log_at_trx_commit => 0 } }, %options);
    my ($primary, @replicas) = $box->databases;
    my $backup  = back_up($primary);
    my $monitor = $box->monitor;
    insert_rows($primary, 50);
    $box->await_replicas($primary, @replicas);
    await_uptime($primary);
    my $kill = sub {
        $primary->crash;
        await_promotion($box) if !$box->settings->{failover_grace};
        $_->copy($backup) for $primary->datadir->children(qr/\Abin\./);
        restore($primary, $backup);
    };
    return ($box, $monitor, $kill, $primary, @replicas);
}

sub stays_fenced ($monitor, $old, $new) {
    wait_until 'the rejoin is decided', sub { $monitor->output =~ /stays fenced/ || $old->follows($new) };
    is $old->value('SELECT COUNT(*) FROM app.writes'), 0, 'the old primary lacks the rows';
    ok !$old->follows($new), 'so it is not attached';
    return ok !$old->is_writable, 'and is read-only';
}

# The monitor replaces a primary that is back, and does not reopen it.
sub is_rewound ($box, $old, $replicas, $rows) {
    my $opened = await_writable($box->databases);
    die "the old primary was reopened, with ${\ $old->value('SELECT COUNT(*) FROM app.writes')} of $rows rows\n"
        if $opened eq $old;
    is is_replaced($box, $old, $replicas, rows => $rows)->{diagnosis}{name}, 'rewound', 'the diagnosis is rewound';
    ok !$old->is_writable, 'the old primary stays closed';
    return $opened;
}

for my $gtid (1, in_full(0)) {
    scenario "holes: gtid=$gtid, a killed primary whose engine was not durable is not rejoined" => sub {
        my ($box, $monitor, $kill, $old, @replicas) = lax_cluster(gtid => $gtid);
        $kill->();
        my $record = is_replaced($box, $old, \@replicas, rows => 50);
        $old->start;
        stays_fenced($monitor, $old, $box->database($record->{winner}));
    };
}

scenario 'holes: nor is it reopened, if it restarts in place' => sub {
    my ($box, $monitor, $kill, $old, @replicas) = lax_cluster(settings => { failover_grace => 120 });
    $kill->();
    $old->start;
    stays_fenced($monitor, $old, is_rewound($box, $old, \@replicas, 50));
};

scenario 'holes: after a clean shutdown there are none, and it is rejoined' => sub {
    my ($box, $monitor, undef, $old, @replicas) = lax_cluster();
    $old->shut_down;
    await_promotion($box);
    $old->start;
    is_replaced($box, $old, [$old, @replicas], rows => 50);
};

for my $case ([mariadb => 'stopped'], in_full(['8.0' => 'paused'])) {
    my ($software, $away) = @$case;
    scenario "restored: $software, from several binlogs ago, Regent $away" => sub {
        my $box = cluster(software => $software);
        my ($primary, @replicas) = $box->databases;
        insert_rows($primary, 5);
        my $backup  = back_up($primary);
        my $monitor = $box->monitor;
        insert_rows($primary->sql('FLUSH LOCAL BINARY LOGS'), 5) for 1 .. 3;
        $box->await_replicas($primary, @replicas);
        await_uptime($primary);
        $monitor = keep_away $box, $monitor, $away => sub {
            $primary->crash;
            restore($primary, $backup);
            $primary->start;
        };
        is_rewound($box, $primary, \@replicas, 20);
    };
}

for my $software ('mariadb', in_full('8.4')) {
    scenario "second tier: $software, it has more than the first" => sub {
        my $box =
            cluster(software => $software, gtid => 1, size => 4, sections => { server4 => { multi_tier_slave => 1 } });
        my ($primary, $lagging, $middle, $leaf) = $box->databases;
        $box->attach($leaf->sql('STOP SLAVE'), $middle);
        my $monitor = $box->monitor;
        insert_rows($primary, 5);
        $box->await_replicas($primary, $lagging, $middle);
        $lagging->sql('STOP SLAVE IO_THREAD');
        insert_rows($primary, 20);
        wait_until 'the second tier has every row', sub { $leaf->value('SELECT COUNT(*) FROM app.writes') == 25 };
        lose_host($_) for $middle, $primary;
        is await_promotion($box)->{winner}, "$lagging", 'the direct replica wins';
        is_intact($box, primaries => [$lagging], replicas => [$leaf], rows => 25);
    };
}

done_testing;
