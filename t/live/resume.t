#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

use lib 't/lib';
use Test::More;
use Regent::Test;

# One cluster serves for every step: each round ends with three healthy servers and another primary.
sub roles ($box) {
    my ($primary) = grep { $_->is_writable } $box->databases;
    return ($primary, grep { $_ ne $primary } $box->databases);
}

sub is_as_configured ($box, $primary, @replicas) {
    is $_->value('SELECT @@rpl_semi_sync_master_enabled'), $_ == $primary ? 1 : 0,
        "semi-sync on $_ is as its role needs"
        for $box->databases;
    is_deeply [$_->replication->@{qw(Master_User Using_Gtid Connect_Retry)}],
        ['repl', $box->gtid ? 'Slave_Pos' : 'No', 1], "$_ has its channel settings"
        for @replicas;
    return;
}

subtest 'the manager is killed after each step of a failover' => sub {
    my $box = sandbox(semisync => 1, gtid => 1, settings => { failover_cooldown => 0 });
    for my $step (qw(freeze collect catch_up promote open), in_full(qw(lock decide fence confirm repoint))) {
        my ($primary, @replicas) = roles($box);
        my $monitor = $box->monitor(fault => "KILL,$step");
        my $writer  = $box->writer;
        $writer->await_acks(5);
        $replicas[0]->sql('STOP SLAVE IO_THREAD');
        $writer->await_acks(5);
        $primary->crash;
        is $monitor->exit_code, -1, "killed after $step";

        $monitor = $box->start_regent('monitor')->await_output(qr/failover from \Q$primary\E to \S+: done/);
        my ($winner) = grep { $_->is_writable } @replicas;
        $primary->start;
        is_intact(
            $box,
            writer    => $writer,
            primaries => [$primary, $winner],
            replicas  => [grep { $_ ne $winner } $box->databases]
        );
        is_as_configured($box, roles($box));
        $monitor->stop;
    }
};

subtest 'the manager is killed after each step of a switch' => sub {
    my $box = sandbox(semisync => 1);
    for my $step (qw(withdraw block promote retire), in_full(qw(prepare catch_up open repoint))) {
        my ($old, $new) = roles($box);
        my $writer = $box->writer;
        $writer->await_acks(5);
        is $box->regent('switch', '--yes', '--to', "$new", { fault => "KILL,$step" })->exit_code, -1,
            "killed after $step";

        my $is_finished = $step =~ /promote|open|retire|repoint/;
        my $monitor =
            $box->start_regent('monitor')
            ->await_output(
            $is_finished ? qr/switch from .*: done/ : $step eq 'prepare' ? qr/watching/ : qr/switch of .*: undone/);
        my @primaries = ($old, $is_finished ? $new : ());
        is_intact(
            $box,
            writer    => $writer,
            primaries => \@primaries,
            replicas  => [grep { $_ ne $primaries[-1] } $box->databases]
        );
        is_as_configured($box, roles($box));
        $monitor->stop;
    }
};

subtest 'the winner of a switch restarts just after it was opened' => sub {
    my $box = sandbox(gtid => 1, settings => { failover_grace => 60 });
    my ($old, $new, $other) = $box->databases;
    my $monitor = $box->monitor(fault => 'STOP,open');
    my $writer  = $box->writer;
    $writer->await_acks(5);
    my $switch = $box->start_regent('switch', '--yes', '--to', "$new");
    wait_until 'the manager is held', sub { $monitor->is_frozen };
    $writer->await_acks(5, $new);
    $new->crash;
    $new->start;
    ok $new->replication, 'it is back with its old channel';
    $monitor->signal('CONT');
    $box->await_operation('reopen');
    ok !$new->replication, 'which is gone when it is reopened';
    is_intact($box, writer => $writer, primaries => [$old, $new], replicas => [$old, $other]);
};

subtest 'an unfinished failover does not start the cooldown' => sub {
    my $box = sandbox();
    my ($primary, $winner, $other) = $box->databases;
    my $monitor = $box->monitor(fault => 'KILL,freeze');
    $primary->crash;
    $monitor->finish;
    $monitor = $box->start_regent('monitor');
    is $box->await_operation(failover => 2)->{outcome}, 'done', 'the second attempt goes through';
    is_intact($box, primaries => [$winner], replicas => [$other]);
};

subtest 'a manager that was paused, and overtaken, changes nothing when it wakes' => sub {
    my $box = sandbox(gtid => 1, settings => { lock_timeout => 2 });
    my ($primary, $first_choice, $winner) = $box->databases;
    $box->write_config($box->hook('master_ip_failover_script'));
    my $sleeper = $box->monitor(fault => 'STOP,confirm');

    $box->name('other');
    $box->sections->{server3} = { candidate_master => 1 };
    my $successor = $box->write_config->start_regent('monitor')
        ->await_output(qr/another Regent manager holds the lock; standing by/);
    $primary->crash;
    wait_until 'the first manager is frozen', sub { $sleeper->is_frozen };
    is $box->await_operation('failover')->{winner}, "$winner", 'the second manager takes over';

    my $calls = $box->hook_calls;
    $sleeper->signal('CONT')->await_output(qr/standing by/);
    $successor->stop;
    is $sleeper->exit_code, 20, 'once it has the lock again, the first finds that its journal does not match';
    is scalar(grep { "@$_" !~ /--command=status/ } ($box->hook_calls)[$calls .. $box->hook_calls - 1]), 0,
        'it called no hook';
    insert_rows($winner, 3);
    is_intact($box, primaries => [$winner], replicas => [$first_choice], rows => 3);
};

done_testing;
