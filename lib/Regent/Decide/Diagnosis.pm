package Regent::Decide::Diagnosis;

use v5.26;
use warnings;
use experimental 'signatures';

# What is wrong with a primary that missed a ping. The names are the same in the log, the JSON and the docs.

use Exporter 'import';
use List::Util                  qw(any first);
use Regent::Decide::Containment qw(containment holding_of progress_of);
use Regent::Decide::Evidence 'may_have_holes';
use Regent::Decide::Topology qw(followers has_restarted is_deposed is_receiving is_up source_of voters_on_duty);

our @EXPORT_OK = qw(diagnose diagnose_restart diagnose_stall waits_for_lock);

# $evidence:
#   probe       the manager's own: { answer => alive, refused, silent or untested, detail }
#   process     gone, present or unknown, from the helper on the primary's host
#   witnesses   [{ id, answer, host_is_silent, beside_manager }]
#   receiving   ids of replicas that got events or heartbeats since the last look
#   quiet_for   seconds since the primary last answered
#   host_quiet_for  seconds since anybody had a sign of life from its host; see Regent::Observe::Silence
#   local       the primary is on the manager's host
sub diagnose ($snapshot, $primary, $evidence) {
    my $verdict = _without_grace($snapshot, $primary, $evidence);
    my $grace   = $snapshot->{settings}{failover_grace};
    return $verdict if !$verdict->{fail_over} || $evidence->{quiet_for} >= $grace;
    return _wait($verdict->{name}, "$verdict->{reason}; failover_grace gives it $grace s to come back");
}

sub _without_grace ($snapshot, $primary, $evidence) {
    my ($answer, $process) = ($evidence->{probe}{answer}, $evidence->{process});
    my @witnesses = $evidence->{witnesses}->@*;
    my $hearing   = first { $_->{answer} eq 'alive' } @witnesses;
    return _wait(alive => 'it answers the manager')                   if $answer eq 'alive';
    return _wait(alive => "it answers on the host of $hearing->{id}") if $hearing;
    return _act(crashed => 'it refuses connections and its process is gone')
        if $answer eq 'refused' && $process eq 'gone';
    return _wait(alive => "$evidence->{receiving}[0] still receives from it") if $evidence->{receiving}->@*;

    my @observers = _observers($evidence);
    if ($answer eq 'refused') {
        if ($process eq 'present') {
            my $deadline = $snapshot->{settings}{shutdown_timeout};
            return _wait(stopping => 'it refuses connections, but its process is there: it is stopping or starting')
                if $evidence->{quiet_for} < $deadline;
            return _wait(
                stopping => "its process has neither ended nor answered for $deadline s. It may be flushing, so Regent"
                    . ' does not kill it: end it, and the failover follows');
        }
        my @replicas = followers($snapshot, $primary->{id});
        my @lost     = grep { $_->{channel}{receiver} eq 'connecting' } @replicas;
        return _wait(stopping => 'it refuses connections, but a replica is still attached')
            if any { $_->{channel}{receiver} eq 'running' } @replicas
            and $evidence->{quiet_for} < $snapshot->{settings}{shutdown_timeout};
        return _act(crashed => 'it refuses connections and every replica has lost it') if @lost || @observers;
    }

    return _wait(unknown => 'only the manager has lost it, as far as can be told: no second observer could test it')
        if !@observers || $answer eq 'untested';
    my $timeout = $snapshot->{settings}{failure_timeout};
    my @bereft  = _who_have_lost_its_host($snapshot, $primary, $evidence);
    return _act(
        silent => "nothing from its host for $snapshot->{settings}{host_timeout} s, to the manager or to " . join ', ',
        @bereft
    ) if @bereft;
    return _wait(suspect => 'it does not answer') if $evidence->{quiet_for} < $timeout;
    return _act(silent => "no answer for $timeout s, to the manager or to " . join ', ', map { $_->{id} } @observers);
}

# Silence is believed sooner if it is the whole host's, and more than half of the voters find it so.
sub _who_have_lost_its_host ($snapshot, $primary, $evidence) {
    my $timeout = $snapshot->{settings}{host_timeout} // return;
    return if $evidence->{host_quiet_for} < $timeout || !$evidence->{probe}{host_is_silent};
    my %is_voter = map  { $_->{id} => 1 } voters_on_duty($snapshot, $primary->{id});
    my @bereft   = grep { $is_voter{$_} } map { $_->{id} } grep { $_->{host_is_silent} } $evidence->{witnesses}->@*;
    return 2 * @bereft > keys %is_voter ? @bereft : ();
}

# A witness on the manager's host shares the manager's network trouble, unless the primary is on that host too.
sub _observers ($evidence) {
    my @tested = grep { $_->{answer} ne 'untested' } $evidence->{witnesses}->@*;
    return $evidence->{local} || (any { !$_->{beside_manager} } @tested) ? @tested : ();
}

# A primary that came back with less than a replica has would reuse positions and GTIDs for other transactions.
# $restart comes from Regent::Observe::Restart.
sub diagnose_restart ($snapshot, $primary, $restart) {
    return _wait(restarted => 'it restarted without a binary log') if !$primary->{log_bin};
    for my $row (grep { $_ != $primary && !_is_astray($snapshot, $_) } $snapshot->{servers}->@*) {
        my $missing = _beyond_restarted($row, $primary, $restart) // next;
        return _act(rewound => "it restarted without $missing, which $row->{id} has");
    }
    my $holes = may_have_holes($primary->{remembered} // $primary, $restart);
    return $holes ? { _act(rewound => $holes)->%*, is_suspicion => 1 } : _wait(restarted => 'it restarted in place');
}

# One that a reset has stranded has less than the primary, whatever its numbers say.
sub _is_astray ($snapshot, $row) {
    return 1 if ($snapshot->{memory}{stranded}{ $row->{id} } // {})->{by_reset};

    return is_deposed($snapshot, $row->{id}) || $snapshot->{memory}{behind}{ $row->{id} };
}

sub _beyond_restarted ($row, $primary, $restart) {
    my $id   = $primary->{id};
    my %have = (flavor => $primary->{flavor}, complete => 1, $restart->%{qw(gtids position sizes)});
    my @questions;
    if (is_up($row)) {
        my $history = any { $_ eq $row->{id} } $restart->{outdated}->@*;
        push @questions, [\%have, holding_of($row, $id, complete => 0, history => $history)];
    }

    # A restart begins a new file, so what a replica had before it cannot lie in that one. Someone who has opened the
    # primary, and has this replica following it again, has seen to that.
    my $is_settled = !$primary->{read_only} && (!is_up($row) || is_receiving($row));
    if ($restart->{sizes} && !$is_settled && source_of($row->{remembered} // {}) eq $id) {
        my %sizes = ($restart->{sizes}->%*, has_restarted($primary) ? ($restart->{position}{file} => 0) : ());
        push @questions, [+{ %have, sizes => \%sizes }, { position => progress_of($row->{remembered}) }];
    }
    return first { defined } map { containment(@$_, $primary)->{missing} } @questions;
}

# $evidence: sessions (the primary's process list), stuck_for (seconds that its position could not be read or did
# not move), write_failing_for (seconds, under ping_type=INSERT). Returns nothing if commits go through.
sub diagnose_stall ($settings, $evidence) {
    my $timeout = $settings->{failure_timeout};
    my @waiting = grep { $_->{time} >= $timeout && !waits_for_lock($_) } $evidence->{sessions}->@*;
    my $for_ack = any { ($_->{state} // '') =~ /semi-sync ACK/i } $evidence->{sessions}->@*;
    my $writing = $evidence->{write_failing_for} >= $timeout;
    return { _wait(stalled => 'commits wait for a semi-sync acknowledgement that no replica gives')->%*, for_ack => 1 }
        if $for_ack && (@waiting || $writing);

    my $stuck = $evidence->{stuck_for} >= $timeout
        && ($evidence->{unreadable}
        || any { ($_->{state} // '') =~ /commit|query end|free space|binlog|to disk/i } @waiting);
    return if !$stuck && !$writing;
    my $reason = 'it answers but cannot commit; its disk may be full or stalled';
    return $writing ? _act(stalled => $reason) : _wait(stalled => $reason);
}

# For a backup's lock, say. Blocked is not dead.
sub waits_for_lock ($session) { return ($session->{state} // '') =~ /\AWaiting for .*\block\b/ }

sub _wait ($name, $reason) { return { name => $name, reason => $reason, fail_over => 0 } }
sub _act  ($name, $reason) { return { name => $name, reason => $reason, fail_over => 1 } }

1;
