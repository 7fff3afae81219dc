#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

# People touch the cluster: they promote a replica, and start what they should not.

use lib 't/lib';
use Regent::Test::Lab;
use Test::More;
use Regent::Test;
use Regent::Test::Case;

my %RECIPE = (
    'RESET SLAVE ALL' => ['STOP SLAVE', 'RESET SLAVE ALL'],
    'RESET SLAVE'     => ['STOP SLAVE', 'RESET SLAVE'],
    'STOP SLAVE'      => ['STOP SLAVE'],
    'only IO_THREAD'  => ['STOP SLAVE IO_THREAD'],
    'only read_only'  => [],
);

sub promote_by_hand ($replica, $recipe) { return $replica->sql($RECIPE{$recipe}->@*, 'SET GLOBAL read_only = 0') }

sub is_adopted ($box, $writer, $chosen, $other) {
    wait_until "$other is moved to $chosen", sub { $other->follows($chosen) || $other->is_writable };
    die "$other was opened beside $chosen\n" if $other->is_writable;
    is status_of($box)->{primary}, "$chosen", 'status shows it as the primary';
    return is_intact($box, writer => $writer, primaries => [$chosen], replicas => [$other], rows => 5);
}

for my $case (
    [mariadb => 'RESET SLAVE ALL', 'paused',  'writable'],
    [mariadb => 'only IO_THREAD',  'paused',  'read-only'],
    [mariadb => 'STOP SLAVE',      'stopped', 'read-only'],
    ['8.4'   => 'STOP SLAVE',      'paused',  'writable'],
    in_full(
        [mariadb => 'RESET SLAVE',    'paused', 'read-only'],
        [mariadb => 'STOP SLAVE',     'paused', 'writable'],
        [mariadb => 'only read_only', 'paused', 'writable'],
    )
    )
{
    my ($software, $recipe, $away, $returns) = @$case;
    scenario "adopted: $software, $recipe, Regent $away, the old primary returns $returns" => sub {
        my ($box, $monitor, $old, $other, $chosen) = watched_cluster(software => $software);
        my $writer;
        $monitor = keep_away $box, $monitor, $away => sub {
            $old->crash;
            promote_by_hand($chosen, $recipe);
            $writer = $box->writers_everywhere(pause => 0.02);
            $writer->await_acks(5, $chosen);
        };
        is_adopted($box, $writer, $chosen, $other);

        $old->start($returns eq 'writable' ? (read_only => undef, super_read_only => undef) : ());
        wait_until 'the old primary is read-only', sub { !$old->is_writable };
        await_rounds($old);
        ok !$old->is_writable,   'the old primary stays closed';
        ok $chosen->is_writable, 'and the new one open';
        is scalar($box->history('reopen')), 0, 'nothing was reopened';
    };
}

scenario 'adopted: the old primary is back, read-only, before Regent is' => sub {
    my ($box, $monitor, $old, $other, $chosen) = watched_cluster();
    my $writer;
    keep_away $box, $monitor, paused => sub {
        $old->crash;
        promote_by_hand($chosen, 'STOP SLAVE');
        $old->start;
        $writer = $box->writers_everywhere(pause => 0.02);
        $writer->await_acks(5, $chosen);
        $box->await_replicas($old, $other);
    };
    wait_until 'Regent has chosen a side', sub { $other->follows($chosen) || $old->is_writable };
    die "the old primary was reopened\n" if $old->is_writable;
    is_adopted($box, $writer, $chosen, $other);
    ok !$old->is_writable, 'the old primary stays closed';
};

scenario 'adopted: the old primary is rejoined before its replica is moved' => sub {
    my ($box, $monitor, $old, $other, $chosen) = watched_cluster();
    keep_away $box, $monitor, stopped => sub {
        $old->crash;
        insert_rows(promote_by_hand($chosen, 'RESET SLAVE ALL'), 5);
        $old->start;
        $box->await_replicas($old, $other);
    };
    is_intact($box, primaries => [$chosen], replicas => [$old, $other], rows => 10);
};

for my $recipe ('STOP SLAVE', in_full('only read_only')) {
    scenario "no writes yet: $recipe" => sub {
        my ($box, $monitor, $old, $other, $chosen) = watched_cluster();
        keep_away $box, $monitor, paused => sub {
            $old->crash;
            promote_by_hand($chosen, $recipe);
        };
        is_refused($box, $monitor, closed => [$other]);
        like codes_in(status_of($box)->{blockers}), qr/\bother_writer\b/, 'status names the other writer';
        is_adopted($box, $box->writers_everywhere(pause => 0.02), $chosen, $other);
    };
}

for my $case ([mariadb => 3], in_full([mariadb => 0], ['8.4' => 3])) {
    my ($software, $writes) = @$case;
    scenario "by position: $software, the winner had stopped and taken $writes writes" => sub {
        my ($box, $monitor, $old, $chosen) = watched_cluster(software => $software, gtid => 0);
        await_rounds($chosen, 2);
        $monitor->stop;
        $old->crash;
        promote_by_hand($chosen, 'STOP SLAVE');
        insert_rows($chosen, 1) for 1 .. $writes;
        $chosen->sql('SET GLOBAL read_only = 1');
        my $failover = $box->regent('failover', '--yes', '--to', "$chosen", '--accept-loss');
        ok $chosen->is_writable, 'it is promoted' or diag $failover->output;
        is $failover->exit_code, $writes ? 10 : 0, 'which needs attention only after writes';
        return if !$writes;
        like $failover->output, qr/may have taken writes.*attached by position.*--reseed/, 'the report says why';

        $box->write_config(repl_password => $box->repl_password);
        $old->start;
        my $rejoin = $box->regent('rejoin', "$old", '--yes');
        return is_intact($box, primaries => [$chosen], replicas => [$old]) if $software eq 'mariadb';
        like $rejoin->output, qr/taken writes before its promotion.*--reseed/,
            'the old primary is not attached past them';
    };
}

scenario 'a replica that was writable all along stops no failover' => sub {
    my $box = cluster(gtid => 1);
    my ($old, $winner, $careless) = $box->databases;
    $careless->sql('SET GLOBAL read_only = 0');
    my $monitor = $box->monitor;
    insert_rows($old, 5);
    $box->await_replicas($old, $winner, $careless);
    $old->crash;
    is await_promotion($box)->{winner}, "$winner", 'the first replica is promoted';
    is_intact($box, primaries => [$winner], replicas => [], rows => 5);
    $box->await_replicas($winner, $careless);
    is_deeply $careless->checksums, $winner->checksums, 'the writable one follows it, with the same checksums';
};

# The guard's lease is failure_timeout, and it asks the replicas many times in each.
use constant TWO_LEASES => 4;

sub guarded_cluster (%settings) {
    my $box     = lab_cluster(gtid => 1, settings => { self_fence => 1, %settings });
    my $monitor = $box->monitor;
    wait_until 'the guard is armed', sub { status_of($box)->{monitor}{guard} };
    return ($box, $box->lab, $monitor, $box->databases);
}

scenario q{guard: START SLAVE on the winner's leftover channel reopens nothing} => sub {
    my ($box, $lab, $monitor, $old, @replicas) = guarded_cluster(skip_reset_slave => 1);
    my $writer = $box->writers_everywhere(pause => 0.02);
    $writer->await_acks(5, $old);
    $lab->cut($old->host, 'both', $lab->manager, map { $_->host } @replicas);
    my $winner = $box->database(await_promotion($box)->{winner});
    $writer->await_acks(5, $winner);
    ok !$old->is_writable, 'the guard has closed the old primary';

    # What it took while it was cut off would stop the winner's applier.
    $lab->cut($lab->manager, 'both', $old->host);
    $lab->heal($old->host);
    $winner->sql('START SLAVE IO_THREAD');
    wait_until 'the winner receives from it', sub { $winner->replication->{Slave_IO_Running} eq 'Yes' };
    ok holds_for(TWO_LEASES, sub { !$old->is_writable }), 'the deposed primary stays closed';

    $winner->sql('STOP SLAVE');
    is_deeply [$writer->stop->writers], ["$old", "$winner"], 'there was one writer at a time';
    is_intact($box, primaries => [$winner], replicas => [others($box, $old, $winner)]);
};

for my $fate ('cut off', in_full('killed')) {
    scenario "guard: only a monitor reopens what it closed; the monitor was $fate" => sub {
        my ($box, $lab, $monitor, $primary, @replicas) = guarded_cluster();
        insert_rows($primary, 5);
        $fate eq 'killed' ? $monitor->slay : $lab->cut($lab->manager, 'both');
        $lab->cut($primary->host, 'both', map { $_->host } @replicas);
        wait_until 'the guard closes the primary', sub { !$primary->is_writable };
        $lab->heal($primary->host);
        $box->await_replicas($primary, @replicas);
        ok holds_for(TWO_LEASES, sub { !$primary->is_writable }), 'it stays closed, though its replicas follow again';

        $lab->heal($lab->manager);
        $monitor = $box->start_regent('monitor') if $fate eq 'killed';
        await_writable($primary);
        wait_until 'status is green', sub { status_of($box)->{ok} };
        is_intact($box, writer => $box->writers_everywhere, primaries => [$primary], replicas => \@replicas, rows => 5);
    };
}

done_testing;
