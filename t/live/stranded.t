#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

# Failures that could leave a cluster without a primary, although one is to be had.

use lib 't/lib';
use Test::More;
use Regent::Test;
use Regent::Test::Case;
use Regent::Test::Rival;
use Regent::Test::Tripwire;
use Regent::Test::Writer;

# $id is what Regent calls the dead winner. @before are the servers that took writes until its death.
sub is_failed_over_from ($manager, $id, $writer, $survivors, @before) {
    my $record = await_promotion($manager);
    is $record->{primary}, $id, 'there is a failover from the winner of the switch';
    my $primary = $manager->database($record->{winner});
    return is_intact(
        $manager,
        writer    => $writer,
        primaries => [@before, $primary eq $before[-1] ? () : $primary],
        replicas  => [grep { $_ ne $primary } @$survivors]
    );
}

for my $case (['with', gtid => 1], ['with', gtid => 0, semisync => 1], in_full(['without', gtid => 1])) {
    my ($with, %options) = @$case;
    my $setup = join ', ', map { "$_=$options{$_}" } sort keys %options;

    scenario "switch: the winner dies as it is being opened, $with a monitor, $setup" => sub {
        my $box = cluster(%options);
        my ($old, $winner, $other) = $box->databases;
        my $opening = qr/\bSET\b.*\bread_only\s*=\s*'?(?:0|OFF)/is;
        my $wire    = Regent::Test::Tripwire->new(database => $winner, statement => $opening, signal => 'KILL');
        my $manager = Regent::Test::Rival->of($box, $wire->section)->write_config(repl_password => $box->repl_password);
        my $monitor = $with eq 'with' && $manager->monitor;
        my $writer  = $box->writers_everywhere(pause => 0.02);
        $writer->await_acks(5, $old);
        $wire->arm($winner);
        $manager->regent('switch', '--yes', '--to', $winner->name);
        ok $wire->has_fired, 'the winner dies before the statement reaches it';
        is_failed_over_from($manager, $wire->id, $writer, [$old, $other], $old);
    };

    scenario "switch: the winner dies just after it was opened, $with a monitor, $setup" => sub {
        my $box = cluster(%options);
        my ($old, $winner, $other) = $box->databases;
        my %fault   = (fault => 'STOP,open');
        my $monitor = $with eq 'with' && $box->monitor(%fault);
        my $writer  = $box->writers_everywhere(pause => 0.02);
        $writer->await_acks(5, $old);
        my $switch = $box->start_regent('switch', '--yes', '--to', $winner->name, $monitor ? () : \%fault);
        my $actor  = $monitor || $switch;
        wait_until 'the manager is held', sub { $actor->is_frozen };
        $writer->await_acks(5, $winner);
        $winner->crash;
        $actor->signal('CONT');
        is_failed_over_from($box, "$winner", $writer, [$old, $other], $old, $winner);
    };
}

# A MariaDB replica that was killed knows its GTIDs, but not its place in the primary's binlog.
sub cluster_with_ten_rows () {
    my $box = cluster(gtid => 1);
    my ($primary, @replicas) = $box->databases;
    my $monitor = $box->monitor;
    insert_rows($primary, 10);
    $box->await_replicas($primary, @replicas);
    return ($box, $monitor, $primary, @replicas);
}

for my $more (5, in_full(0)) {
    scenario "restarted replicas: they boot with skip_slave_start, and the primary has $more rows more" => sub {
        my ($box, $monitor, $primary, @replicas) = cluster_with_ten_rows();
        keep_away $box, $monitor, paused => sub {
            $_->crash for @replicas;
            insert_rows($primary, $more);
            $_->start(skip_slave_start => 1) for @replicas;
            $primary->crash;
        };
        is_replaced($box, $primary, \@replicas, rows => 10 + $more);
    };
}

for my $away ('paused', in_full('stopped')) {
    scenario "restarted replicas: one has more, and the primary's host is lost; Regent $away" => sub {
        my ($box, $monitor, $primary, $behind, $ahead) = cluster_with_ten_rows();
        $monitor = keep_away $box, $monitor, $away => sub {
            $behind->crash;
            insert_rows($primary, 5);
            $box->await_replicas($primary, $ahead);
            $ahead->crash;
            lose_host($primary);
            $_->start for $behind, $ahead;
        };
        is_replaced($box, $primary, [$behind, $ahead], rows => 15);
    };
}

sub start_waiting_client ($box, $primary, $number) {
    my $writer  = Regent::Test::Writer->start($box->directory, [[$primary]], user => 'boss');
    my $waiting = q{SELECT COUNT(*) FROM information_schema.processlist WHERE info LIKE 'INSERT%' AND time_ms > 50};
    wait_until 'its commit waits', sub { $primary->value($waiting) == $number };
    return $writer;
}

# One commit that waits for its acknowledgement holds up the next, which holds the binlog's lock meanwhile.
for my $case ([2, 'crash', 1], [2, 'shut_down', 0], in_full([1, 'crash', 1])) {
    my ($clients, $end, $gtid) = @$case;
    scenario "pair: after a $end, privileged clients write at once; clients=$clients, gtid=$gtid" => sub {
        my $box = cluster(size => 2, gtid => $gtid, semisync => 1, settings => { failover_grace => 120 });
        my ($primary, $replica) = $box->databases;
        $replica->sql('STOP SLAVE', 'CHANGE MASTER TO MASTER_CONNECT_RETRY = 3600', 'START SLAVE');
        insert_rows($primary, 5);
        $box->await_replicas($primary, $replica);
        my $monitor = $box->monitor;
        await_uptime($primary);

        $primary->$end;
        wait_until 'the replica has used up its first retry', sub { $replica->replication->{Last_IO_Errno} };

        # The clients are to be there before the monitor.
        $monitor->signal('STOP');
        $primary->start(rpl_semi_sync_master_enabled => 1);
        my @writers = map { start_waiting_client($box, $primary, $_) } 1 .. $clients;
        $monitor->signal('CONT');

        await_writable($primary);
        $_->stop for @writers[1 .. $#writers];
        is_intact($box, writer => $writers[0], primaries => [$primary], replicas => [$replica], rows => 5);
        is scalar($box->history('failover')), 0, 'there was no failover';
    };
}

done_testing;
