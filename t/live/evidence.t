#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

# A proof holds only for the server, the ackers and the time that were really observed.

use lib 't/lib';
use Regent::Test::Lab;
use Test::More;
use Regent::Test;
use Regent::Test::Case;
use Regent::Test::Util 'has_ended';

sub fences_of ($record) {
    return join ' ', map { $_->{name} } $record->{fences}->@*;
}

# Each runs $meanwhile while the monitor does not read the primary, and returns the monitor that is then in charge.
my %GAP = (
    'a pause' => sub ($box, $monitor, $primary, $meanwhile) {
        await_uptime($primary);
        return keep_away $box, $monitor, paused => sub {
            $primary->shut_down->start->sql('SET GLOBAL read_only = 0');
            $box->await_replicas($primary, others($box, $primary));
            $meanwhile->();
        };
    },
    'a stop'       => sub ($box, $monitor, $,        $meanwhile) { keep_away $box, $monitor, stopped => $meanwhile },
    'a suspension' => sub ($box, $monitor, $primary, $meanwhile) {
        $monitor->signal('STOP');
        wait_until 'its lock has lapsed', sub { !$primary->value(q{SELECT IS_USED_LOCK('regent')}) };
        $meanwhile->();
        return $monitor->signal('CONT');
    },
    'a broken link' => sub ($box, $monitor, $primary, $meanwhile) {
        $box->lab->cut($primary->host, 'both', $box->lab->manager);
        $monitor->await_output(qr/: alive: /);
        wait_until 'its lock has lapsed', sub { !$primary->value(q{SELECT IS_USED_LOCK('regent')}) };
        $meanwhile->();
        return $monitor;
    },
);

# In the gap, semi-sync is turned off, and the primary is cut off from all but its clients.
sub cut_off_in_gap ($gap, %settings) {
    my $box = lab_cluster(gtid => 1, semisync => 1, settings => \%settings);
    my ($primary, @replicas) = $box->databases;
    my $monitor = $box->monitor;
    insert_rows($primary, 5);
    $box->await_replicas($primary, @replicas);
    await_rounds($primary, 2);
    my $writer;
    my $meanwhile = sub {
        $primary->sql('SET GLOBAL rpl_semi_sync_master_enabled = 0');
        $box->lab->cut($primary->host, 'both', $box->lab->manager, map { $_->host } @replicas);
        $writer = $box->writer(1, pause => 0.02);
        $writer->await_acks(5, $primary);
    };
    $monitor = $GAP{$gap}->($box, $monitor, $primary, $meanwhile);
    return ($box, $monitor, $writer, $primary, @replicas);
}

for my $gap ('a pause', 'a suspension', in_full('a stop', 'a broken link')) {
    scenario "gap: after $gap, semi-sync proves nothing" => sub {
        my ($box, $monitor, $writer, $old, @replicas) = cut_off_in_gap($gap);
        my $record = is_replaced($box, $old, \@replicas, rows => 5);
        ok scalar($writer->stop->missing_on($box->database($record->{winner}))), 'acknowledged writes are lost';
        isnt $record->{verdict}{name}, 'lossless', 'so it is not called lossless';
        unlike fences_of($record), qr/ackers_frozen/, 'nor fenced by its ackers';
    };
}

# The monitor misses the primary only after half a second, by when a quick pause is over.
scenario 'gap: nor after a pause that ends as soon as the primary is cut off' => sub {
    my $box = lab_cluster(gtid => 1, semisync => 1);
    my ($old, @replicas) = $box->databases;
    my $monitor = $box->monitor;
    $box->await_replicas(insert_rows($old, 5), @replicas);
    await_rounds($old, 2);
    $box->regent('pause');
    $box->lab->cut($old->host, 'both', $box->lab->manager, map { $_->host } @replicas);
    $box->regent('resume');
    my $record = is_replaced($box, $old, \@replicas, rows => 5);
    is $record->{verdict}{name}, 'unknown', 'the verdict is unknown';
    unlike fences_of($record), qr/ackers_frozen/, 'and its ackers are no fence';
};

scenario 'gap: under require_fence=1 the failover is refused' => sub {
    my ($box, $monitor, $writer, $primary, @replicas) = cut_off_in_gap('a stop', require_fence => 1);
    is_refused($box, $monitor, saying => qr/no failover .*require_fence/, code => 'no_fence', closed => \@replicas);
    $box->lab->heal($primary->host);
    is_intact($box, writer => $writer, primaries => [$primary], replicas => \@replicas, rows => 5);
};

for my $who (in_full('the monitor', 'a command')) {
    scenario "gap: once require_fence is lifted, as the refusal says, $who fails over" => sub {
        my ($box, $monitor, $writer, $old, @replicas) = cut_off_in_gap('a stop', require_fence => 1);
        my ($refusal) = $monitor->await_output(qr/no failover .*require_fence.*\n/)->output =~ /(require_fence is.*)/;
        $writer->stop;
        lose_host($old);
        $box->write_config(require_fence => 0);
        if ($who eq 'the monitor') {
            $monitor->signal('HUP');
        }
        else {
            $monitor->stop;
            obey($box, $refusal, 'failover');
        }
        is_replaced($box, $old, \@replicas, rows => 5);
    };
}

# One configured replica does not receive, so the primary has as many ackers as the config has replicas.
sub hide_stranger ($box) {
    my ($primary, undef, $idle, $stranger) = $box->databases;
    forget_server($box, $stranger);
    $idle->sql('STOP SLAVE IO_THREAD');
    return wait_until 'two ackers are left', sub {
        insert_rows($primary, 1);
        $primary->value(q{SHOW STATUS LIKE 'Rpl_semi_sync_master_clients'}) == 2;
    };
}

sub warns_of_stranger ($box, $primary) {
    await_rounds($primary);
    my $status = status_of($box);
    like codes_in($status->{host_loss_blockers}), qr/\blone_acker\b/,
        'status warns that a lost host is not failed over';
    return is codes_in($status->{blockers}), '', 'and that a crash is';
}

my %STRANGER_REFUSAL = (saying => qr/no failover .*not in the config/, code => 'lone_acker');

scenario 'stranger: it is cut off together with the primary' => sub {
    my $box = lab_cluster(size => 4, gtid => 1, semisync => 1);
    my ($primary, $replica, $idle, $stranger) = $box->databases;
    hide_stranger($box);
    my $monitor = $box->monitor;
    my $writer  = $box->writers_everywhere(pause => 0.02);
    warns_of_stranger($box, $primary);

    $box->lab->cut($_->host, 'both', $box->lab->manager, $replica->host, $idle->host) for $primary, $stranger;
    $writer->await_acks(5, $primary);
    is_refused($box, $monitor, %STRANGER_REFUSAL, closed => [$replica, $idle]);
    $box->lab->heal($primary->host, $stranger->host);
    is_intact($box, writer => $writer, primaries => [$primary], replicas => [$replica, $stranger]);
};

for my $case ([mariadb => 'beside all the others'], in_full(['8.4' => 'in the place of another'])) {
    my ($software, $where) = @$case;
    scenario "stranger: $software, $where, and the primary's host is lost" => sub {
        my $box = cluster(software => $software, size => 4, semisync => 1);
        my ($primary, $replica, $idle, $stranger) = $box->databases;
        $where =~ /beside/ ? forget_server($box, $stranger) : hide_stranger($box);
        my $monitor = $box->monitor;
        warns_of_stranger($box, $primary);

        lose_host($primary);
        is_refused($box, $monitor, %STRANGER_REFUSAL, closed => [$replica, $idle]);
        $box->regent('failover', '--yes', '--accept-loss');
        my $record = is_replaced($box, $primary, [$replica, $idle]);
        isnt $record->{verdict}{name}, 'lossless', '--accept-loss goes on, and claims nothing';
    };
}

scenario 'stranger: a plain crash is failed over' => sub {
    my $box = cluster(size => 4, gtid => 1, semisync => 1);
    my ($primary, $replica, $idle) = $box->databases;
    hide_stranger($box);
    my $monitor = $box->monitor;
    my $writer  = $box->writers_everywhere(pause => 0.02);
    $writer->await_acks(5, $primary);
    $primary->crash;
    my $record = is_replaced($box, $primary, [$replica, $idle], writer => $writer);
    is $record->{verdict}{name}, 'lossless', q{the primary's binlog is the proof};
};

# The only replica that received 50 acknowledged rows crashes before it applies them, and is back, stopped.
sub restart_lone_acker (%options) {
    my $box = cluster(semisync => 1, %options);
    my ($primary, $behind, $acker) = $box->databases;
    my $monitor = $box->monitor;
    $behind->sql('STOP SLAVE IO_THREAD');
    $acker->sql('STOP SLAVE SQL_THREAD');
    insert_rows($primary, 50);
    wait_until 'it has received them', sub { $acker->has_reached($primary, 'received') };
    await_uptime($acker);
    $acker->crash;
    $acker->start(skip_slave_start => 1);
    cmp_ok rows_in_relay_log($acker), '>=', 50, 'the relay log has survived the crash';
    return ($box, $monitor, $primary, $behind, $acker);
}

sub rows_in_relay_log ($database) {
    my @files = $database->datadir->children(qr/\Arelay\.\d+\z/);
    return scalar map { $_->slurp_raw =~ /inserted by a test/g } @files;
}

for my $case ([mariadb => 1], ['8.0' => 1], in_full([mariadb => 0])) {
    my ($software, $gtid) = @$case;
    scenario "restarted acker: $software, gtid=$gtid, its relay log is read from disk" => sub {
        my ($box, $monitor, $primary, $behind, $acker) = restart_lone_acker(software => $software, gtid => $gtid);
        await_rounds($acker);
        lose_host($primary);
        is_replaced($box, $primary, [$behind, $acker], rows => 50);
    };
}

scenario 'restarted acker: its relay log is gone' => sub {
    my ($box, $monitor, $primary, $behind, $acker) = restart_lone_acker(gtid => 1);
    $acker->sql('CHANGE MASTER TO MASTER_CONNECT_RETRY = 2');
    is rows_in_relay_log($acker), 0, 'a change of settings discards it';
    await_rounds($acker);
    lose_host($primary);
    is_refused($box, $monitor, code => 'lone_acker', closed => [$behind, $acker]);
};

sub restart_sshd_under ($database, @prefix) {
    needs('root and namespaces', $> == 0 && system('unshare --pid --fork --mount-proc true 2>/dev/null') == 0);
    my $host = $database->host;
    $host->stop_sshd;
    $host->prefix(\@prefix);
    $host->start_sshd;
    return $host->prefix([]);
}

# The monitor may never learn the primary's process, so that is not waited for.
sub watch_and_freeze ($box, $primary) {
    my $monitor = $box->start_regent('monitor')->await_output(qr/watching/);
    wait_until 'it has logged in to the host', sub { $primary->directory->child('sshd.log')->slurp =~ /Accepted/ };
    await_rounds($primary, 10);
    $primary->freeze;
    return $monitor;
}

# Each misleads the helper, freezes the primary, and returns the monitor.
my %WRONG_PLACE = (
    'SSH leads into a container' => sub ($box, $primary) {
        restart_sshd_under($primary, qw(unshare --pid --fork --kill-child --mount-proc));
        return watch_and_freeze($box, $primary);
    },
    q{SSH leads to another server's host, with the same paths} => sub ($box, $primary) {
        my @paths = map { $_->directory } ($box->databases)[-1], $primary;
        my $mount = 'mount --bind "$1" "$2" && shift 2 && exec "$@"';
        restart_sshd_under($primary, qw(unshare --mount sh -c), $mount, 'sh', @paths);
        return watch_and_freeze($box, $primary);
    },
    'the pid file has moved' => sub ($box, $primary) {
        return keep_away $box, $box->monitor, stopped => sub {
            $primary->shut_down->start(pid_file => $primary->directory . '/moved.pid');
            $primary->sql('SET GLOBAL read_only = 0');
            $box->await_replicas($primary, others($box, $primary));
            $primary->freeze;
        };
    },
);

sub mislead ($place, %settings) {
    my $box = cluster(gtid => 1, settings => { failure_timeout => 2, %settings });
    my ($primary, @replicas) = $box->databases;
    insert_rows($primary, 5);
    $box->await_replicas($primary, @replicas);
    return ($box, $WRONG_PLACE{$place}->($box, $primary), $primary, @replicas);
}

sub none_was_killed ($box) {
    return is join(' ', grep { has_ended($_->pid) } $box->databases), '', 'no server was killed';
}

for my $place (sort keys %WRONG_PLACE) {
    scenario "wrong place: $place" => sub {
        my ($box, $monitor, $primary, @replicas) = mislead($place, require_fence => 1);
        wait_until 'the monitor has decided', sub { $monitor->output =~ /no failover / || $box->history };
        none_was_killed($box);
        is_refused($box, $monitor, saying => qr/no failover .*require_fence/, closed => \@replicas);
        $primary->thaw;
        is_intact($box, primaries => [$primary], replicas => \@replicas, rows => 5);
    };
}

scenario 'wrong place: without require_fence, the failover claims no fence' => sub {
    my ($box, $monitor, $primary, @replicas) = mislead('SSH leads into a container');
    my $record = is_replaced($box, $primary, \@replicas, rows => 5);
    unlike fences_of($record), qr/process_gone/, 'the living primary is not called gone';
    isnt $record->{verdict}{name}, 'lossless', 'nor the failover lossless';
    none_was_killed($box);
};

done_testing;
