package Regent::Decide::Topology;

use v5.26;
use warnings;
use experimental 'signatures';

# Who is the primary, who follows whom, and who has a vote.

use Exporter 'import';
use List::Util              qw(all any first uniq);
use Regent::Decide::Writers qw(has_own_writes was_opened_by_hand was_primary_meanwhile);
use Regent::Position 'gtids';

our @EXPORT_OK =
    qw(row_of is_up known source_of followers voters voters_on_duty is_deposed is_parked is_stopped is_writer find_primary has_restarted errant_transactions
    usurpers interim_primaries can_commit other_writers loyal_voters is_receiving is_writable_source no_primary_text);

sub row_of ($snapshot, $id) {
    return first { $_->{id} eq $id } $snapshot->{servers}->@*;
}

sub is_up     ($row) { return $row->{state} eq 'up' }
sub known     ($row) { return is_up($row)     ? $row                    : $row->{remembered} // {} }
sub source_of ($row) { return $row->{channel} ? $row->{channel}{source} : '' }

sub followers ($snapshot, $id) {
    return grep { source_of($_) eq $id && !_is_dormant($snapshot, $_) } $snapshot->{servers}->@*;
}

sub has_restarted ($row) {
    return is_up($row) && $row->{remembered} && $row->{started_at} != $row->{remembered}{started_at};
}

sub is_receiving ($row) { return $row->{channel} && $row->{channel}{receiver} eq 'running' }

# The mark is void once a replica that had been moved away follows the server again: someone has reinstated it.
# A leftover channel on its successor shows no such thing, though it starts again when that one restarts.
sub is_deposed ($snapshot, $id) {
    my $memory = $snapshot->{memory};
    return 0 if !$memory->{deposed}{$id};
    my @moved = grep { !$memory->{behind}{ $_->{id} } && !$memory->{deposed}{ $_->{id} } } followers($snapshot, $id);
    return 0 if any { $_->{id} ne ($memory->{primary} // '') } @moved;

    my ($successor) = @moved;
    return 1 if !$successor || !$successor->{read_only} || !is_receiving($successor);
    return known(row_of($snapshot, $id))->{read_only} && ($memory->{closed} || has_restarted($successor)) ? 1 : 0;
}

sub voters ($snapshot, $primary_id) {
    my @voters = grep { $_->{id} ne $primary_id && !$_->{ignore_fail} && !is_deposed($snapshot, $_->{id}) }
        $snapshot->{servers}->@*;
    return @voters;
}

# For rules that need more than half: one drained server may be away without costing a vote. Only one, since a majority
# of the rest then still overlaps any majority of all. Half of the rest does not, so rules that make do with half must
# count all. The guard asks all, so its fence needs most of all.
sub voters_on_duty ($snapshot, $primary_id) {
    my @voters  = voters($snapshot, $primary_id);
    my $drained = first { $_->{drained} } @voters;
    return @voters if !$drained || $snapshot->{settings}{self_fence} || @voters < 2;
    return @voters if is_up($drained) || $drained->{drained}{keeps_vote};
    return grep { $_ != $drained } @voters;
}

# The voters that replicate from the primary, at any depth, or that are only waiting to be attached to it.
sub loyal_voters ($snapshot, $primary_id) {
    my $is_loyal = sub ($row) {
        return 1 if source_of($row) eq $primary_id || $snapshot->{memory}{behind}{ $row->{id} };
        return !!row_of($snapshot, source_of($row))->{channel};
    };
    return grep { $_->{locked} && $_->{channel} && $is_loyal->($_) } voters($snapshot, $primary_id);
}

# Replicas that someone has made writable since the primary was last seen open.
sub usurpers ($snapshot, $primary_id) {
    my @rows     = $snapshot->{servers}->@*;
    my @replicas = grep { $_->{channel} } @rows;
    return
        grep { $_->{id} ne $primary_id && was_opened_by_hand($_, \@replicas) && !is_deposed($snapshot, $_->{id}) }
        @rows;
}

sub interim_primaries ($snapshot, $primary_id) {
    my @others = grep { $_->{id} ne $primary_id && !is_deposed($snapshot, $_->{id}) } $snapshot->{servers}->@*;
    return grep { was_primary_meanwhile($_) } @others;
}

sub can_commit ($row) {
    return 0 if !is_up($row)         || $row->{read_only};
    return !$row->{semisync}{active} || $row->{semisync}{clients};
}

# The servers that may be taking clients' writes besides this one. A deposed one is demoted at first contact.
sub other_writers ($snapshot, $id) {
    my @alone = grep { is_up($_) && !$_->{read_only} && !$_->{channel} } $snapshot->{servers}->@*;
    return uniq grep({ $_->{id} ne $id && !is_deposed($snapshot, $_->{id}) } @alone), usurpers($snapshot, $id);
}

# Writable, and nobody's replica, except in a ring of two or over a channel that is merely left over.
sub is_writer ($snapshot, $row) {
    return 0 if !is_up($row) || $row->{read_only};
    return
           !$row->{channel}
        || _is_dormant($snapshot, $row)
        || source_of(row_of($snapshot, source_of($row))) eq $row->{id}
        || _has_lost_passive_half($snapshot, $row);
}

# The primary of a ring looks like a replica once the other half is dead or has no channel. Had someone made that
# half the primary meanwhile, it would be writable, or have replicas that it did not have.
sub _has_lost_passive_half ($snapshot, $row) {
    return 0 if $row->{id} ne ($snapshot->{memory}{primary} // '');
    my $half = row_of($snapshot, source_of($row));
    return 0 if is_up($half) && !$half->{read_only};
    return all { source_of($_->{remembered} // {}) eq $half->{id} } followers($snapshot, $half->{id});
}

# Returns the primary's row, or undef and the reason. What is remembered stands until the servers contradict it.
sub find_primary ($snapshot) {
    my @rows    = $snapshot->{servers}->@*;
    my @writers = grep { is_writer($snapshot, $_) && !is_deposed($snapshot, $_->{id}) } @rows;
    my @leaders = grep { followers($snapshot, $_->{id}) } @writers;

    if (my $remembered = row_of($snapshot, $snapshot->{memory}{primary} // '')) {
        return _overtaker($snapshot, $remembered) // $remembered if any { $_ == $remembered } @writers;
        my $successor = _successor($snapshot, $remembered);
        return $successor if $successor;
        my $following = followers($snapshot, $remembered->{id});
        return $leaders[0] if @leaders == 1 && followers($snapshot, $leaders[0]{id}) > $following;
        return $leaders[0] if @leaders == 1 && source_of($remembered) eq $leaders[0]{id};
        return $remembered if $following || !$remembered->{channel} || is_stopped($remembered);
        return $remembered if is_deposed($snapshot, source_of($remembered));
    }
    return $leaders[0]                                                                  if @leaders == 1;
    return (undef, 'several servers are writable and have replicas: ' . _ids(@leaders)) if @leaders;

    my @tops = grep { !$_->{channel} && followers($snapshot, $_->{id}) } @rows;
    return _top_as_primary($snapshot, $tops[0]) if @tops == 1 && !@writers;
    return (undef, 'the replicas follow ' . _ids(@tops) . (@writers ? ', but ' . _ids(@writers) . ' is writable' : ''))
        if @tops;
    return (undef, 'no server can be reached') if !any { is_up($_) } @rows;
    return (undef, 'no configured server is the source of another');
}

# A primary that has been fenced by taking its ackers away is still writable. Its successor has them now.
sub _overtaker ($snapshot, $remembered) {
    return if can_commit($remembered) && !$remembered->{awaits_ack};
    return if any { is_receiving($_) } followers($snapshot, $remembered->{id});
    my $is_followed = sub ($row) {
        any { is_receiving($_) && $_ != $remembered } followers($snapshot, $row->{id});
    };
    my @leaders = grep { !is_receiving($_) && $is_followed->($_) } other_writers($snapshot, $remembered->{id});

    # In a pair nobody is left to follow it. Only another manager's work counts, since a person may want a test server.
    @leaders = grep { (!$_->{channel} || is_parked($_)) && has_own_writes($_) } usurpers($snapshot, $remembered->{id})
        if !@leaders && $snapshot->{memory}{took_over};
    return @leaders == 1 ? $leaders[0] : undef;
}

sub no_primary_text ($why) {
    return
        "cannot tell which server is the primary: $why. Leave only the primary writable, or name it: 'regent reopen SERVER'";
}

# With nothing remembered, the passive half of a ring that has died looks just like a dead primary above an
# intermediate one that is writable.
sub _top_as_primary ($snapshot, $top) {
    return $top if is_up($top) && !$top->{read_only};
    my $rival = first { is_writable_source($snapshot, $_) } followers($snapshot, $top->{id});
    return $top if !$rival;
    return (undef,
              "$rival->{id} is writable and has replicas, but follows $top->{id}, which takes no writes."
            . " If $rival->{id} is the primary, stop its replication; if not, make it read-only");
}

sub is_writable_source ($snapshot, $row) {
    return is_up($row) && !$row->{read_only} && any { source_of($_) eq $row->{id} } $snapshot->{servers}->@*;
}

# The server that a person, or a manager that has since died, put in the place of a primary that takes no writes.
sub _successor ($snapshot, $former) {
    my $memory = $snapshot->{memory};
    my $is_out =
        is_up($former)
        ? $former->{read_only} && (has_restarted($former) || $memory->{closed} || $memory->{took_over})
        : $former->{state} eq 'down' && !any { is_receiving($_) } followers($snapshot, $former->{id});
    return if !$is_out;

    my @usurpers = usurpers($snapshot, $former->{id});

    return if @usurpers != 1;
    my ($row) = @usurpers;
    my $before = ($row->{remembered} // {})->{channel};
    return if !$before || $before->{applier} ne 'running' || is_receiving($row);
    return $memory->{took_over} || has_own_writes($row) ? $row : ();
}

# What a replica has committed that the primary never had.
sub errant_transactions ($snapshot, $row, $primary) {
    my $source = known($primary);
    my $own    = gtids($row, $row->{gtids});
    my @alike  = grep { ($_->{flavor} // '') eq $row->{flavor} } $source;

    # With no word from the primary, only what no other server has can be told from its transactions.
    @alike = grep { $_ != $row && is_up($_) && $_->{flavor} eq $row->{flavor} } $snapshot->{servers}->@* if !@alike;
    my $errant = $own->minus(gtids($row, map { $_->{gtids} } @alike));
    return $errant->minus($errant->written_by($source))
        if $row->{flavor} eq 'mysql' && is_up($primary) && !$row->{other_channels}->@*;

    $errant = $errant->written_by($row);
    return $errant if $row->{flavor} ne 'mariadb';

    # A MariaDB primary that was rebuilt, or logs no replicated events, does not know what its predecessors wrote.
    # In strict mode a replica cannot have replicated past a truly errant transaction.
    $errant = $errant->minus(gtids($row, $row->{gtid_applied}, $snapshot->{memory}{inherited}));
    $errant = $errant->beyond(gtids($row, $snapshot->{memory}{inherited})) if !$source->{log_updates};
    return $row->{strict_gtids} && $row->{log_updates} ? $errant->beyond(gtids($row, $row->{gtid_applied})) : $errant;
}

sub is_stopped ($row) { return $row->{channel}{receiver} eq 'stopped' && $row->{channel}{applier} eq 'stopped' }

sub is_parked ($row) { return $row->{channel} && $row->{channel}{on_feed} && is_stopped($row) }

# skip_reset_slave, or a promotion by hand, leaves the new primary with its old channel.
sub _is_dormant ($snapshot, $row) {
    return 0 if !$row->{channel} || $row->{read_only};
    my $memory     = $snapshot->{memory};
    my $is_primary = $row->{id} eq ($memory->{primary} // '');
    return 1 if $is_primary && ($row->{channel}{receiver} eq 'stopped' || $memory->{deposed}{ source_of($row) });
    return is_stopped($row) && any { source_of($_) eq $row->{id} && $_->{id} ne source_of($row) }
        $snapshot->{servers}->@*;
}

sub _ids (@rows) {
    return join ' and ', map { $_->{id} } @rows;
}

1;
