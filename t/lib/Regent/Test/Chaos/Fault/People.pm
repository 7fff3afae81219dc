package Regent::Test::Chaos::Fault::People;

use v5.26;
use warnings;
use experimental 'signatures';

# What a DBA, a backup and other people's replicas do to a cluster.

use Time::HiRes        qw(sleep time);
use Regent::Test::Util qw(patience run_or_die wait_until);

sub faults ($class, %cluster) {
    return (
        'promotion by hand'            => \&promote_by_hand,
        'primary restored'             => \&restore_primary,
        'primary has short binlog'     => \&shorten_binlog,
        'binlog reset'                 => \&reset_binlog,
        'settings changed'             => \&change_settings,
        'pause, kill primary'          => \&crash_in_pause,
        'clean restart of primary'     => \&restart_primary,
        'clean restart of replica'     => \&restart_replica,
        'backup on primary'            => \&backup_on_primary,
        'backup on replica, then kill' => \&backup_on_replica,
        !$cluster{strict}
        ? ()
        : (
            'semi-sync off and on'  => \&toggle_semisync,
            'semi-sync off, unseen' => \&semisync_off_unseen,
            'stranger acknowledges' => \&stranger_acknowledges,
        ),
    );
}

# Regent is paused, or stopped, while $work runs.
sub out_of_sight ($round, $work) {
    my ($stage, $box) = ($round->stage, $round->box);
    my $is_stopped = rand() < 0.5;
    $is_stopped ? $stage->monitor->stop : $box->regent('pause');
    my $has_worked = eval { $work->(); 1 };
    my $error      = $@;
    $is_stopped ? $stage->start_monitor : $box->regent('resume');
    return $has_worked || die $error;
}

# With their source dead, they have then applied all that they ever will.
sub drain (@replicas) {
    for my $replica (@replicas) {
        wait_until "$replica has applied its relay log", sub {
            my $status = $replica->replication;
            $status->{Slave_IO_Running} ne 'Yes'
                && $status->{Slave_SQL_Running_State} =~ /has read all relay log/
                && !$replica->value('SELECT COUNT(*) FROM information_schema.innodb_trx');
        };
    }
    return;
}

sub set_semisync ($database, $value) { return $database->sql("SET GLOBAL rpl_semi_sync_master_enabled = $value") }

# The DBA takes either replica, and so may throw away what only the other has.
sub promote_by_hand ($round) {
    my ($chosen, $other) = $round->replicas;
    my $recipe      = $round->pick(['STOP SLAVE', 'RESET SLAVE ALL'], ['STOP SLAVE'], ['STOP SLAVE IO_THREAD']);
    my $moves_other = $round->stage->gtid && rand() < 0.3;
    $round->mark($round->stage->gtid ? 'doubtful' : 'spoilt', $round->primary);
    $round->mark(spoilt => $other) if !$round->stage->gtid;
    return out_of_sight $round, sub {
        $round->primary->crash;
        drain($chosen, $other);
        $chosen->sql(@$recipe);
        $round->discard_all_but($chosen);
        $round->unprotect($chosen);
        $round->promoted_by_hand($chosen);
        my ($own_rows, $other_rows) = map { $_->value('SELECT COUNT(*) FROM app.writes') } $chosen, $other;
        $round->mark(spoilt => $other)                          if $other_rows > $own_rows;
        $round->box->attach($other->sql('STOP SLAVE'), $chosen) if $moves_other && $other_rows <= $own_rows;
        $chosen->sql('SET GLOBAL read_only = 0');
        $round->writer->await_acks(5, $chosen);
    };
}

# The primary comes back with less than it had. What no replica has is then the DBA's loss.
sub set_primary_back ($round, $set_back) {
    my $primary = $round->primary;
    out_of_sight $round, sub {
        $primary->crash;
        drain($round->replicas);
        $round->discard_all_but($round->replicas) if !$round->stage->strict;
        $set_back->();
        $primary->start;
    };

    # MySQL keeps its GTIDs in a table too, so with only its binlog cut it may still have all that the replicas have.
    my $is_reopened = sub {
        grep { $_->{kind} eq 'reopen' && $_->{outcome} eq 'done' } $round->records->@*;
    };
    return $round->within(patience, sub { $round->successor || $is_reopened->() })
        || $round->lacks_primary('a primary in the end');
}

# The copy is like a snapshot of its volume.
sub restore_primary ($round) {
    my $primary = $round->primary;
    my $copy    = $primary->directory->child('backup');
    $round->afterwards(sub { $copy->remove_tree({ safe => 0 }) });

    # On a busy machine the copy can outlast failure_timeout.
    out_of_sight $round, sub {
        $primary->freeze;
        run_or_die('cp', '-a', $primary->datadir, $copy);
        $primary->thaw;
    };
    for (0 .. rand 3) {
        $round->await_writes(10);
        $primary->sql('FLUSH LOCAL BINARY LOGS') if rand() < 0.6;
    }
    $round->await_writes(10);
    $round->mark(doubtful => $primary);
    return set_primary_back($round, sub { $primary->install($copy) });
}

sub shorten_binlog ($round) {
    my $primary = $round->primary;
    my $end     = $primary->binlog_position;
    $round->await_writes;
    $round->mark(spoilt => $primary);
    return set_primary_back($round, sub { $primary->cut_binlog($end) });
}

# The replicas cannot follow it after that, so the DBA has stopped them, and semi-sync with them. Then it crashes.
sub reset_binlog ($round) {
    my ($primary, $box) = ($round->primary, $round->box);
    $round->writer->hold;
    $box->await_replicas($primary, $round->replicas);
    set_semisync($primary, 0) if $round->unprotect($primary);
    $_->sql('STOP SLAVE IO_THREAD') for $round->replicas;
    $round->mark(spoilt => $primary->reset_binlog);
    $round->writer->release;
    $round->await_writes(10 + int rand 60);
    $primary->crash;
    return if $round->await_decision;

    $round->lacks_primary;
    $box->regent('failover', '--yes', '--accept-loss');
    return $round->await_successor;
}

# None of them can lose a write in a crash of the server alone, and status has seen it.
sub change_settings ($round) {
    my ($primary, @replicas) = ($round->primary, $round->replicas);
    my ($name, $value, @databases) = $round->pick(
        [sync_binlog     => 0,  $primary],
        [relay_log_purge => 1,  @replicas],
        [max_connections => 20, @replicas],
        $primary->software->is_mariadb ? () : [offline_mode => 1, @replicas],
        $round->stage->strict ? [rpl_semi_sync_master_enabled => 1, $round->replica] : (),
    )->@*;
    for my $database (@databases) {
        my $before = $database->value("SELECT \@\@$name");
        $database->sql("SET GLOBAL $name = $value");
        $round->afterwards(sub {
            return if !$database->pid || $name =~ /semi_sync/ && $database->is_writable;
            $database->sql("SET GLOBAL $name = $before");
        });
    }
    $round->await_writes;
    $round->stage->status;
    return $round->crash_primary;
}

sub crash_in_pause ($round) {
    $round->box->regent('pause');
    $round->primary->crash;
    $round->breach('a pause holds', 'it failed over while it was paused') if $round->await_decision(2);
    $round->box->regent('resume');
    return $round->await_successor;
}

sub restart_primary ($round) {
    my $restart = sub { $round->primary->shut_down->start };
    return rand() < 0.5 ? $restart->() : out_of_sight($round, $restart);
}

sub restart_replica ($round) {
    $round->keeps_primary(1);
    return $round->replica->shut_down->start;
}

# Gives a way to end the backup early.
sub start_backup ($round, $database) {
    my $session = $database->session;
    $session->do('FLUSH TABLES WITH READ LOCK');
    my $end = sub { undef $session };
    $round->afterwards($end);
    return $end;
}

sub backup_on_primary ($round) {
    $round->keeps_primary(1);
    if (rand() < 0.5) {
        $_->local_sql('GRANT ALL ON infra.* TO regent') for $round->stage->databases;
        $round->stage->replace_monitor(settings => { ping_type => 'INSERT' });
        $round->await_writes(40);
    }
    start_backup($round, $round->primary);
    return sleep 2 + rand 1.5;
}

# The backup does not end for the failover's sake: the other replica is there to be promoted.
sub backup_on_replica ($round) {
    start_backup($round, $round->replica);
    $round->await_writes;
    $round->primary->crash;
    return $round->await_successor;
}

# Once it is on again, what was written meanwhile is as safe as the rest, since a later write was acknowledged.
sub toggle_semisync ($round) {
    my $primary = $round->primary;
    set_semisync($primary, 0);
    $round->await_writes(10 + int rand 40);
    set_semisync($primary, 1);
    $round->await_writes(10 + int rand 40);
    $round->semisync_is_manual(1);
    $round->lab->cut_power($primary);
    return $round->await_decision || $round->lacks_primary;
}

# The primary is then cut off, and goes on committing. Regent may promote beside it only if it says that it is unfenced,
# and require_fence allows that.
sub semisync_off_unseen ($round) {
    my ($stage, $primary) = ($round->stage, $round->primary);
    my $requires_fence = rand() < 0.5;
    $stage->replace_monitor(settings => { require_fence => 1 }) if $requires_fence;
    out_of_sight $round, sub {
        $round->lab->cut($round->lab->manager, 'both', $primary->host);
        $round->unprotect($primary);
        set_semisync($primary, 0);
        $stage->isolate($primary);
        $round->await_writes;
    };
    return $round->lacks_primary if !$round->await_decision;

    $round->within(patience, sub { $round->verdicts });
    my ($record) = grep { $_->{verdict} } $round->records->@*;
    $round->await_writes;
    return if $requires_fence || !$record || $record->{fences}->@*;
    $stage->heal;
    return $round->await_demotion($primary, $record->{started});
}

# The last writes are only on the primary and on a replica that Regent does not know.
sub stranger_acknowledges ($round) {
    my ($primary, $stranger) = ($round->primary, $round->stage->stranger);
    $round->box->refill($stranger, $primary);
    $round->afterwards(sub { $stranger->sql('STOP SLAVE', 'RESET SLAVE ALL') });
    my $idle = $round->other;
    if (rand() < 0.5) {
        $idle->sql('STOP SLAVE IO_THREAD');
        $round->afterwards(sub { $idle->sql('START SLAVE') if $idle->replication && !$idle->is_writable });
    }
    $round->await_writes(60);
    $round->lab->cut($_->host, 'both', $primary->host) for $round->replicas;
    $round->await_writes;
    $round->lab->cut_power($primary);
    return $round->await_decision || $round->lacks_primary;
}

1;
