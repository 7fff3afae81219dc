#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

# People make another server the primary, in ways that leave few traces.

use lib 't/lib';
use Test::More;
use Regent::Test;
use Regent::Test::Case;
use Regent::Test::Util 'run_or_die';

sub is_the_only_writer ($box, $primary) {
    return is join(' ', grep { $_->pid && $_->is_writable } $box->databases), "$primary", "only $primary is writable";
}

scenario 'a replica is opened while the old primary still runs' => sub {
    my ($box, $monitor, $old, $other, $chosen) = watched_cluster();
    keep_away $box, $monitor, paused => sub {
        $chosen->sql('STOP SLAVE', 'SET GLOBAL read_only = 0');
        await_rounds($old, 2);
        insert_rows($chosen, 3);
        await_rounds($old, 3);
        like codes_in(status_of($box)->{blockers}), qr/other_writer/, 'status is red for it';
        $old->shut_down;
    };
    is_refused($box, $monitor, code => 'other_writer', closed => [$other]);
    is $box->regent('failover', '--yes', '--to', $chosen->name)->exit_code, 0, 'the command that it names works';
    is_intact($box, primaries => [$chosen], replicas => [$other], rows => 8);
};

for my $then ('stays down', in_full('is back read-only')) {
    scenario "a replica without GTIDs is promoted by a restart; the old primary $then" => sub {
        my ($box, $monitor, $old, $other, $chosen) = watched_cluster(software => '8.4', gtid => 0);
        keep_away $box, $monitor, paused => sub {
            $old->crash;
            $chosen->shut_down->start(super_read_only => undef, skip_slave_start => 1);
            insert_rows($chosen, 3);
            $old->start if $then =~ /back/;
        };
        $monitor->await_output(qr/\Q$chosen\E (?:has been made the primary|is writable)/);
        await_rounds($other);
        is_the_only_writer($box, $chosen);
    };
}

scenario 'a replica that restarted writable, and has taken no writes, is closed by the failover' => sub {
    my ($box, $monitor, $old, $winner, $stray) = watched_cluster();
    keep_away $box, $monitor, paused => sub {
        $old->crash;
        $stray->shut_down->start(read_only => undef, skip_slave_start => 1);
    };
    is_replaced($box, $old, [$winner, $stray], rows => 5);
};

scenario 'a server that was promoted by hand has restarted read-only' => sub {
    my ($box, $monitor, $old, $other, $chosen) = watched_cluster();
    $monitor = keep_away $box, $monitor, stopped => sub {
        $old->crash;
        $chosen->sql('STOP SLAVE', 'RESET SLAVE ALL', 'SET GLOBAL read_only = 0');
        insert_rows($chosen, 3);
        $chosen->shut_down->start;
    };
    is_refused($box, $monitor, saying => qr/\Q$chosen\E has stopped replicating and taken writes/, closed => [$other]);
    $chosen->sql('SET GLOBAL read_only = 0');
    is_intact($box, primaries => [$chosen], replicas => [$other], rows => 8);
};

scenario 'a DBA goes back to a deposed primary when its successor dies' => sub {
    my ($box, $monitor, $first, $second, $third) = watched_cluster(settings => { failover_cooldown => 0 });
    $first->crash;
    is_replaced($box, $first, [$second, $third]);
    $box->await_operation('failover');
    keep_away $box, $monitor, paused => sub {
        $second->crash;
        $first->start->sql('SET GLOBAL read_only = 0');
        insert_rows($first, 3);
    };
    $monitor->await_output(qr/no failover of \Q$second: $first\E is writable(?!.*paused)/);
    await_rounds($third);
    is_the_only_writer($box, $first);
    $third->sql('STOP SLAVE');
    $box->attach($third, $first);
    wait_until 'it is the primary again', sub { status_of($box)->{primary} eq $first };
    is_intact($box, primaries => [$first], replicas => [$third], rows => 8);
};

scenario 'a replica is restored from before a failover, and the old primary starts writable' => sub {
    my ($box, $monitor, $old, $winner, $other) = watched_cluster(settings => { auto_rejoin => 0 });
    my $backup = $box->directory->child('backup');
    $other->shut_down;
    run_or_die('cp', '-a', $other->datadir, $backup);
    $box->await_replicas($old, $other->start);
    await_rounds($old);
    $old->crash;
    is_replaced($box, $old, [$winner, $other]);
    $other->shut_down->install($backup)->start;
    $box->await_replicas($winner, $other);
    $old->start(read_only => undef);
    $monitor->await_output(qr/deposed primary \Q$old\E is back, writable, and was demoted/);
    is_the_only_writer($box, $winner);
};

scenario 'a switch goes ahead beside a writable replica, but not beside one that has left' => sub {
    my ($box, $monitor, $old, $new, $other) = watched_cluster();
    $box->write_config(repl_password => $box->repl_password);
    $monitor->stop;
    $other->sql('STOP SLAVE', 'SET GLOBAL read_only = 0');
    like $box->regent('switch', '--yes', '--to', $new->name)->output, qr/refused.*\Q$other\E is writable/s, 'refused';
    $other->sql('START SLAVE');
    $box->await_replicas($old, $other);
    is $box->regent('switch', '--yes', '--to', $new->name)->exit_code, 0, 'and done once it replicates again';
};

done_testing;
