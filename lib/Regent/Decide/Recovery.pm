package Regent::Decide::Recovery;

use v5.26;
use warnings;
use experimental 'signatures';

# What to do with the journal of an operation that was cut short, given the servers as they are now.

use Exporter 'import';

use List::Util                  qw(all any);
use Regent::Decide::Containment qw(has_gtids progress_of);
use Regent::Decide::Topology    qw(followers is_receiving is_up row_of source_of);
use Regent::Decide::Writers 'has_own_writes';
use Regent::Position::File 'reaches';

our @EXPORT_OK = qw(recovery is_unopened has_old_gone_on);

# By kind and phase: the step to go on from, or none to undo it.
my %NEXT = (
    failover => { closing   => 'freeze', promoting => 'promote', open => 'promote' },
    switch   => { promoting => 'open',   open => 'open' },
    reopen   => { open      => '' },
    add      => { open      => '' },
    undrain  => { open      => 'release' },
    remove   => { open      => 'detach' },
);

# Gives { action => undo, go_on, stop, or drop (nothing is left to do); step; why }.
sub recovery ($journal, $snapshot) {
    my ($kind, $phase) = @$journal{qw(kind phase)};
    if ($kind eq 'failover' || $kind eq 'switch') {
        my $change = _foreign_change($journal, $snapshot);
        return { action => 'stop', why => $change }                          if $change;
        return { action => 'drop', why => 'another manager has seen to it' } if _is_superseded($journal, $snapshot);
        return { action => 'undo', why => "$journal->{primary} was opened again" }
            if $kind eq 'switch'
            && $phase eq 'promoting'
            && is_unopened($journal, $snapshot)
            && has_old_gone_on($journal, $snapshot);
        return _with_old_reopened($journal, $snapshot) if _is_old_reopened($journal, $snapshot);
    }

    my $step = $NEXT{$kind}{$phase} // return { action => 'undo', why => _why_undo($kind) };
    $step = 'repoint' if $kind eq 'failover' && $phase eq 'open' && $journal->{published};
    my $why = $phase eq 'closing' ? 'the winner had not been opened' : 'the winner may already take writes';
    return { action => 'go_on', step => $step, why => $step && $journal->{winner} ? $why : undef };
}

sub _why_undo ($kind) {
    return 'the manager stopped before a winner was chosen'        if $kind eq 'failover';
    return 'the manager stopped before the new primary was opened' if $kind eq 'switch';
    return "the manager stopped during the $kind; run it again";
}

sub _may_be_open ($journal) { return $journal->{phase} eq 'promoting' || $journal->{phase} eq 'open' }

# A journal is acted on only if no server has since been made a primary, or given another source, by someone else.
sub _foreign_change ($journal, $snapshot) {
    my %is_planned = map { $_ => 1 } grep { defined } @$journal{qw(primary winner peer)};
    for my $id ($journal->{primary}, $journal->{replicas}->@*) {
        my $row = row_of($snapshot, $id) // return "$id is in the journal, but no longer in the config";
        next                                            if !is_up($row) || $id eq $journal->{primary};
        return "$id replicates from " . source_of($row) if $row->{channel} && !$is_planned{ source_of($row) };
        next                                            if $id eq ($journal->{winner} // '') && _may_be_open($journal);

        return "$id is no longer a replica" if !$row->{channel};
        my $was_read_only = (($journal->{read_only_since} // {})->{$id} // 0) == $row->{started_at};
        return "$id has been made writable" if $was_read_only && !$row->{read_only};
    }
    return;
}

# There has been a later promotion, and all is again as it was before this one.
sub _is_superseded ($journal, $snapshot) {
    my $old = row_of($snapshot, $journal->{primary});
    return 0 if ($snapshot->{number} // 0) <= $journal->{number} || !is_up($old) || $old->{read_only};
    my @replicas = grep { is_up($_) } map { row_of($snapshot, $_) } $journal->{replicas}->@*;
    return @replicas && all { source_of($_) eq $old->{id} && is_receiving($_) } @replicas;
}

# By a person or another manager, as opposed to having started writable.
sub _is_old_reopened ($journal, $snapshot) {
    my $old = row_of($snapshot, $journal->{primary});
    return 0                                                         if !is_up($old) || $old->{read_only};
    return any { is_receiving($_) } followers($snapshot, $old->{id}) if $journal->{kind} eq 'failover';
    return $old->{started_at} == $journal->{last_seen}{started_at} && _may_be_open($journal);
}

sub _with_old_reopened ($journal, $snapshot) {
    my $why = "$journal->{primary} takes writes again";
    return { action => 'undo', why => $why } if !_may_be_open($journal);

    # Clients may have been sent to the winner, so it is the old primary that has to close.
    my $winner = row_of($snapshot, $journal->{winner});
    return { action => 'go_on', step => $NEXT{ $journal->{kind} }{promoting}, why => "$why, beside the winner" }
        if is_up($winner) && !$winner->{read_only} && !is_receiving($winner);
    return { action => is_unopened($journal, $snapshot) ? 'undo' : 'stop', why => $why };
}

# The opening is not stored at once, and a winner that has restarted since is read-only again.
sub is_unopened ($journal, $snapshot) {
    my $winner = row_of($snapshot, $journal->{winner});
    return 0 if !is_up($winner) || !$winner->{read_only} || $journal->{phase} eq 'open';
    return !has_own_writes({ %$winner, remembered => { $journal->%{qw(flavor gtids)} } }) if has_gtids($winner);
    my $since = ($journal->{read_only_since} // {})->{ $winner->{id} };
    return $since ? $since == $winner->{started_at} : $journal->{kind} eq 'switch';
}

# After a switch had blocked it.
sub has_old_gone_on ($journal, $snapshot) {
    my $old = row_of($snapshot, $journal->{primary});
    return 1 if is_up($old) && !$old->{read_only};
    return any { !reaches($journal->{end}, progress_of($_)) } followers($snapshot, $old->{id});
}

1;
