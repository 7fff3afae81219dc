#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

# The old primary takes writes that Regent does not see: in mid-operation, or past its binlog.

use lib 't/lib';
use Test::More;
use Regent::Test;
use Regent::Test::Case;

sub open_and_write ($database) {
    $database->sql('SET GLOBAL tx_read_only = 0') if $database->software eq 'mariadb';
    $database->sql('SET GLOBAL read_only = 0');
    return insert_rows($database, 3);
}

sub await_staleness ($manager) {
    return ok holds_for(0.6, sub { $manager->is_frozen }), 'it is suspended for longer than a look counts as fresh';
}

sub interrupted_failover ($fault, %options) {
    my $box     = cluster(gtid => 1, %options);
    my $monitor = $box->monitor(fault => "$fault,promote");
    my ($old)   = $box->databases;
    await_uptime($old);
    $old->crash;
    wait_until 'the manager is out of action', sub { !$monitor->is_running || $monitor->is_frozen };
    return ($box, $monitor, $box->databases);
}

for my $case ([KILL => 'crashes again'], [STOP => 'crashes again'], in_full([KILL => 'stays up'])) {
    my ($fault, $then) = @$case;
    scenario "a failover gets $fault before it opens; the old primary takes writes and $then" => sub {
        my ($box, $monitor, $old, @replicas) = interrupted_failover($fault);
        open_and_write($old->start);
        $old->crash               if $then =~ /crashes/;
        await_staleness($monitor) if $fault eq 'STOP';
        $fault eq 'STOP' ? $monitor->signal('CONT') : $box->start_regent('monitor');
        is is_replaced($box, $old, \@replicas, rows => 3)->{verdict}{name}, 'lossless', 'the verdict is lossless';
    };
}

scenario 'once the ackers have moved, such a failover stops for the operator' => sub {
    my ($box, undef, $old, @replicas) = interrupted_failover('KILL', semisync => 1);
    open_and_write($old->start(rpl_semi_sync_master_enabled => 0));
    $old->crash;
    my $monitor = $box->start_regent('monitor');
    is $monitor->exit_code, 20, 'with exit code 20';
    like $monitor->output, qr/written 3 transactions.*'regent resume'/, 'and says what to do';
    ok !$_->is_writable, "$_ stays read-only" for @replicas;
};

scenario 'a DBA finishes a failover, and attaches the old primary' => sub {
    my ($box, undef, $old, $winner, $other) = interrupted_failover('KILL');
    $winner->sql('STOP SLAVE', 'RESET SLAVE ALL', 'SET GLOBAL read_only = 0');
    $other->sql('STOP SLAVE');
    $old->start->sql('SET GLOBAL gtid_slave_pos = @@gtid_binlog_pos');
    $box->attach($_, $winner) for $old, $other;
    $box->start_regent('monitor');
    $box->await_operation('failover');
    $old->sql('STOP SLAVE', 'START SLAVE');
    insert_rows($winner, 3);
    is_intact($box, primaries => [$winner], replicas => [$old, $other], rows => 3);
};

for my $case (['mariadb', 'promote', 'restarts and reopens'], in_full(['8.4', 'catch_up', 'reopens'])) {
    my ($software, $step, $deed) = @$case;
    scenario "$software: a switch is suspended after $step, and a DBA $deed the old primary" => sub {
        my $box = cluster(gtid => 1, software => $software);
        $box->write_config(repl_password => $box->repl_password);
        my ($old, @replicas) = $box->databases;
        my $switch = $box->start_regent('switch', '--yes', '--to', $replicas[0]->name, { fault => "STOP,$step" });
        wait_until 'it is suspended', sub { $switch->is_frozen };
        $old->shut_down->start if $deed =~ /restarts/;
        open_and_write($old);
        await_staleness($switch);
        is $switch->signal('CONT')->exit_code, 1, 'the switch is undone';
        is_intact($box, primaries => [$old], replicas => \@replicas, rows => 3);
    };
}

for my $size (3, in_full(2)) {
    scenario "a switch among $size is killed; the old primary is reopened, takes writes and crashes" => sub {
        my $box = cluster(gtid => 1, size => $size);
        $box->write_config(repl_password => $box->repl_password);
        my ($old, @replicas) = $box->databases;
        $box->regent('switch', '--yes', '--to', $replicas[0]->name, { fault => 'KILL,promote' });
        open_and_write($old);
        $old->crash;
        $box->start_regent('monitor');
        is_replaced($box, $old, \@replicas, rows => 3);
    };
}

scenario 'the only replica has a filter' => sub {
    my ($box, undef, $old, $winner) = watched_cluster(size => 2);
    $winner->sql('STOP SLAVE', q{SET GLOBAL replicate_ignore_table = 'app.writes'}, 'START SLAVE');
    insert_rows($old, 3);
    $old->crash;
    like await_promotion($box)->{verdict}{reason}, qr/it filters what it replicates/, 'the verdict says so';
};

scenario 'the primary is restarted without a binlog' => sub {
    my ($box, $monitor, $old, @replicas) = watched_cluster();
    keep_away $box, $monitor, paused => sub { open_and_write($old->shut_down->start(log_bin => undef)) };
    await_rounds($old);
    like codes_in(status_of($box)->{blockers}), qr/no_binlog/, 'status is red for it';
    $old->crash;
    is_refused($box, $monitor, code => 'no_binlog', closed => \@replicas);
    $box->regent('failover', '--yes', '--accept-loss');
    isnt await_promotion($box)->{verdict}{name}, 'lossless',
        'on the word of the operator it goes on, and claims nothing';
};

scenario 'the primary runs with another binlog while Regent is stopped' => sub {
    my ($box, $monitor, $old, @replicas) = watched_cluster();
    keep_away $box, $monitor, stopped => sub {
        $_->sql('STOP SLAVE') for @replicas;
        open_and_write($old->shut_down->start(log_bin => 'other'));
        $old->crash;
    };
    like await_promotion($box)->{verdict}{reason}, qr/has run again/, 'the verdict says so';
};

done_testing;
