#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

# The manager's own troubles: it is suspended, outvoted, or killed. xt/takeover.t tries every step.

use lib 't/lib';
use Test::More;
use Regent::Test;
use Regent::Test::Case;
use Regent::Test::Rival;
use Regent::Test::Takeover qw(
    attach_by_hand await_frozen killed_in sleepy_cluster suspended_in_failover suspended_in_switch switch_to
    wakes_harmlessly
);
use Regent::Test::Tripwire;

suspended_in_failover(fence => 'exits');
suspended_in_switch(withdraw => 'command', 'moves on');
suspended_in_switch(block    => 'monitor', 'comes back');

# A manager that reaches the primary through a tripwire, and is suspended as it opens it: the hook is its next act.
sub manager_that_naps ($box, $primary) {
    my $opening = qr/\bSET\b.*\bread_only\s*=\s*'?(?:0|OFF)/is;
    my $wire    = Regent::Test::Tripwire->new(database => $primary, statement => $opening, signal => 'STOP');
    return ($wire, Regent::Test::Rival->of($box, $wire->section));
}

scenario 'suspended: while it undoes a switch' => sub {
    my $box = sleepy_cluster();
    my ($old, $new, $third) = $box->databases;
    my ($wire, $napper)     = manager_that_naps($box, $old);
    my (undef, $unwilling)  = $box->hook(unwilling => 'case "$*" in *--command=stop*) exit 1; esac');
    $napper->write_config(master_ip_online_change_script => $unwilling);
    my $sleeper = $napper->start_regent('switch', '--yes', '--to', $new->name);
    $wire->arm($sleeper);
    await_frozen($sleeper);
    switch_to($box, $third);
    wakes_harmlessly($box, $sleeper, $third);
};

scenario 'suspended: between reopening a primary and its hook' => sub {
    my $box = sleepy_cluster(failover_grace => 120);
    my ($old, $new)     = $box->databases;
    my ($wire, $napper) = manager_that_naps($box, $old);
    my $sleeper = $napper->monitor;
    $wire->arm($sleeper);
    await_uptime($old);
    $old->crash;
    $old->start;
    await_frozen($sleeper);
    $box->await_replicas($old, others($box, $old));
    switch_to($box, $new);
    wakes_harmlessly($box, $sleeper, $new);
};

scenario 'suspended: while it waits to demote a deposed primary' => sub {
    my $box     = sleepy_cluster();
    my ($old)   = $box->databases;
    my $sleeper = $box->monitor;
    await_uptime($old);
    $old->crash;
    my $winner = $box->database(await_promotion($box)->{winner});
    await_rounds($winner, 2);
    $sleeper->signal('STOP');

    attach_by_hand($box, $old, $winner);
    switch_to(Regent::Test::Rival->of($box), $old);
    wakes_harmlessly($box, $sleeper, $old);
};

sub starts_on ($replica) { return $replica->value(q{SHOW GLOBAL STATUS LIKE 'Com_start_slave'}) }

sub recovers ($box, $primary, @replicas) {
    $box->await_replicas($primary, @replicas);
    return is_intact($box, writer => $box->writer(1), primaries => [$primary], replicas => \@replicas);
}

# With two of three voters out of its reach, another manager may be holding their locks.
scenario 'minority: a parked replica is not put back' => sub {
    my $box = cluster(size => 4, gtid => 1, semisync => 1);
    my ($primary, $stray, @away) = $box->databases;
    my $monitor = $box->monitor;
    $_->crash for @away;
    await_rounds($stray, 2);
    my $starts = starts_on($stray);

    # The monitor must not see it between the two statements, and take it for one that was stopped on purpose.
    $monitor->signal('STOP');
    $stray->sql('STOP SLAVE', q{CHANGE MASTER TO MASTER_USER = 'regent_feed_parked'});
    $monitor->signal('CONT');
    await_rounds($stray, 10);
    is starts_on($stray), $starts, 'its receiver is not started';

    $_->start for @away;
    recovers($box, $primary, $stray, @away);
};

for my $gtid (0, in_full(1)) {
    scenario "pair: a standby adopts a winner that was opened and is still parked, gtid=$gtid" => sub {
        my $box = cluster(size => 2, gtid => $gtid, semisync => 1);
        my ($old, $winner) = $box->databases;
        insert_rows($old, 5);
        my $first   = $box->monitor;
        my $standby = Regent::Test::Rival->of($box)->standby;
        $_->signal('STOP') for $first, $standby;

        # What a failover leaves behind if its manager dies just after the opening.
        $winner->sql('STOP SLAVE', q{CHANGE MASTER TO MASTER_USER = 'regent_feed_parked'}, 'SET GLOBAL read_only = 0');
        insert_rows($winner, 3);
        my $writer = $box->writers_everywhere(timeout => 60);
        $writer->await_acks(5, $winner);
        $first->slay;
        $standby->signal('CONT')->await_output(qr/has been made the primary|follows \S+ again/);
        wait_until 'the old primary is closed', sub { !$old->is_writable };
        is_intact($box, writer => $writer, primaries => [$winner], replicas => [], rows => 8);
    };
}

# To a manager with no memory, this winner looks like a replica that was left writable and stopped.
scenario 'newcomer: the first writes of a winner reach the old primary of a pair without GTID replication' => sub {
    my $box = cluster(size => 2);
    my ($old, $winner) = $box->databases;
    $box->await_replicas(insert_rows($old, 2), $winner);
    my $first = $box->monitor(fault => 'KILL,open');
    $old->crash;
    is $first->exit_code, -1, 'the first manager is dead';
    insert_rows($winner, 3);

    my $rival = Regent::Test::Rival->of($box);
    $rival->write_config(repl_password => $box->repl_password);
    $rival->start_regent('monitor')->await_output(qr/watching \Q$winner\E/);
    $old->start;
    is_intact($box, primaries => [insert_rows($winner, 1)], replicas => [$old], rows => 6);
};

# The monitor gives its diagnosis when it has asked the witnesses.
sub await_witnesses ($monitor, $witness) {
    $monitor->await_output(qr/: (?:unknown|silent): /);
    return await_rounds($witness, 2);
}

for my $state ('outvoted', in_full('paused')) {
    scenario "minority: without SSH, a monitor that is $state restarts no receiver as a witness" => sub {
        my $box = cluster(size => $state eq 'paused' ? 3 : 4, gtid => 1, semisync => 1, ssh => 0);
        my ($primary, $witness, @rest) = $box->databases;
        my $monitor = $box->monitor;
        my @away    = $state eq 'paused' ? () : @rest;
        $box->regent('pause') if $state eq 'paused';
        $_->crash for @away;
        await_rounds($witness, 2);
        my $starts = starts_on($witness);
        $primary->freeze;
        await_witnesses($monitor, $witness);
        is starts_on($witness), $starts, 'its receiver is not restarted';

        $primary->thaw;
        $_->start for @away;
        recovers($box, $primary, $witness, @rest);
    };
}

scenario 'minority: a witness that a killed manager left stopped is not started' => sub {
    my $box = cluster(size => 4, gtid => 1, semisync => 1, ssh => 0);
    my ($primary, $witness, @away) = $box->databases;
    my $wire    = Regent::Test::Tripwire->new(database => $witness, statement => qr/STOP SLAVE/, signal => 'KILL');
    my $manager = Regent::Test::Rival->of($box, $wire->section);
    my $monitor = $manager->monitor;
    $wire->arm($monitor);
    $primary->freeze;
    is $monitor->exit_code, -1, 'the manager is killed as it stops the receiver';
    $primary->thaw;
    wait_until 'the receiver has stopped', sub { $witness->replication->{Slave_IO_Running} eq 'No' };

    $_->crash for @away;
    my $starts = starts_on($witness);
    $monitor = $manager->start_regent('monitor')->await_output(qr/watching/);
    await_rounds($witness, 10);
    is starts_on($witness), $starts, 'its successor, without a majority, leaves it so';

    $_->start for @away;
    recovers($box, $primary, $witness, @away);
};

killed_in(failover => $_) for qw(freeze promote);
killed_in(switch   => $_) for qw(block open);

# Start hooks that kill the process named in `victim`, once; fail while `broken` exists; and else write `address`.
sub publishing_cluster () {
    my $box   = cluster(gtid => 1);
    my $shell = <<~"SHELL";
        cd '${\ $box->directory}'
        case "\$*" in *--command=start*) ;; *) exit 0 ;; esac
        if [ -e victim ]; then pid=\$(cat victim); rm victim; kill -KILL "\$pid"; exit 1; fi
        if [ -e broken ]; then exit 1; fi
        for argument; do case \$argument in --new_master_port=*) printf %s "\${argument#*=}" > address ;; esac; done
        SHELL
    insert_rows(($box->databases)[0], 5);
    return $box->write_config(map { $box->hook($_, $shell) }
            qw(master_ip_failover_script master_ip_online_change_script));
}

sub is_published ($box, $primary) {
    my $address = $box->directory->child('address');
    my $port    = eval {
        wait_until 'a start hook has succeeded', sub { $address->slurp };
    };
    return is $port, $primary->port, 'the start hook has published the new primary';
}

for my $case ([failover => 'the same workdir'], [switch => 'a standby'], in_full([failover => 'a standby'])) {
    my ($kind, $heir) = @$case;
    scenario "publish: the manager is killed in the start hook of a $kind; $heir" => sub {
        my $box = publishing_cluster();
        my ($old, $new, $third) = $box->databases;
        my $first     = $box->monitor;
        my $manager   = $heir eq 'a standby' ? Regent::Test::Rival->of($box) : $box;
        my $successor = $heir eq 'a standby' && $manager->standby;
        $box->await_replicas($old, $new, $third);
        $box->directory->child('victim')->spew($first->pid);
        $kind eq 'switch' ? $box->regent('switch', '--yes', '--to', $new->name) : $old->crash;
        is $first->exit_code, -1, 'the manager is dead';
        ok $new->is_writable, 'after it has opened the winner';

        $successor ||= $box->start_regent('monitor');
        is_published($box, $new);
        is_intact($box, primaries => [$new], replicas => [$third, $kind eq 'switch' ? $old : ()], rows => 5);
    };
}

for my $fate ('runs on', in_full('is restarted')) {
    scenario "publish: status is red while the start hook fails; the monitor $fate" => sub {
        my $box = publishing_cluster();
        my ($old, @replicas) = $box->databases;
        my $monitor = $box->write_config(failover_cooldown => 0)->monitor;
        my $broken  = $box->directory->child('broken')->touch;
        $old->crash;
        my $winner = $box->database(is_replaced($box, $old, \@replicas, rows => 5)->{winner});
        $box->await_replicas($winner, $old->start);
        $monitor = $monitor->stop && $box->monitor if $fate eq 'is restarted';

        my $status = status_of($box);
        ok !$status->{ok}, 'status is red';
        is codes_in($status->{blockers}), 'unpublished', 'for that reason alone';
        $broken->remove;
        is_published($box, $winner);
        wait_until 'status is green', sub { $box->regent('status')->exit_code == 0 };
    };
}

# The lagging replica needs what only the others' relay logs have, since the primary's host is lost.
sub kill_with_lagging_replica ($box, $step, $lagging, $write) {
    my ($primary) = $box->databases;
    my $monitor = $box->monitor(fault => "KILL,$step");
    insert_rows($primary, 5);
    $box->await_replicas($primary, others($box, $primary));
    $lagging->sql('STOP SLAVE IO_THREAD');
    $write->();
    await_rounds($primary, 2);
    lose_host($primary);
    is $monitor->exit_code, -1, "the manager is killed after $step";
    return $box->start_regent('monitor');
}

for my $step ('park', in_full('open')) {
    scenario "donor: the winner was fed, the donor is parked, and the manager is killed after $step" => sub {
        my $box = cluster(size => 4, semisync => 1, sections => { server2 => { candidate_master => 1 } });
        my ($primary, $winner, $donor, $lagging) = $box->databases;
        my $monitor = kill_with_lagging_replica $box, $step, $lagging, sub {
            insert_rows($primary, 10);
            $box->await_replicas($primary, $winner);
            $winner->sql('STOP SLAVE IO_THREAD');
            insert_rows($primary, 10);
            $box->await_replicas($primary, $donor);
        };
        is await_promotion($box)->{winner}, "$winner", 'the candidate wins';
        is_intact($box, primaries => [$winner], replicas => [$donor, $lagging], rows => 25);
    };
}

scenario 'donor: the winner was the only one, and the manager is killed after promote' => sub {
    my $box = cluster();
    my ($primary, $winner, $lagging) = $box->databases;
    my $monitor = kill_with_lagging_replica $box, 'promote', $lagging, sub {
        insert_rows($primary, 20);
        $box->await_replicas($primary, $winner);
    };
    is await_promotion($box)->{winner}, "$winner", 'the replica that has most wins';
    is_intact($box, primaries => [$winner], replicas => [$lagging], rows => 25);
};

done_testing;
