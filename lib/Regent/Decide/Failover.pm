package Regent::Decide::Failover;

use v5.26;
use warnings;
use experimental 'signatures';

# Whether a failover may go ahead, and to whom. `check`, `status`, --dry-run and the failover itself all ask here.

use Exporter 'import';
use List::Util                  qw(any first);
use Regent::Decide::Containment qw(holding_of reaches_mark);
use Regent::Decide::Election 'elect';
use Regent::Decide::SemiSync 'acknowledgements';
use Regent::Decide::Topology
    qw(can_commit followers has_restarted interim_primaries is_deposed is_stopped is_up known other_writers row_of voters voters_on_duty);
use Regent::Decide::Versions 'version_warnings';
use Regent::Position::File 'position_text';

our @EXPORT_OK = qw(plan_failover votes_needed);

# %request: manual, accept_loss, to, excluded, lossy, any_history, underway (this failover has stopped the replicas
# itself), and host, which says of the primary's host:
#   process (gone, present or unknown), can_kill, binlog (it can be read), binlog_whole (no reboot can have cut it),
#   answers (the server itself does)
sub plan_failover ($snapshot, $primary, %request) {
    my $host = $request{host};
    my $plan = {
        elect(
            $snapshot, $primary, %request,
            tail        => $host->{binlog},
            any_history => $request{any_history} || $request{accept_loss}
        )->%*,
        primary  => $primary->{id},
        replicas => [map { $_->{id} } grep { $_->{locked} } followers($snapshot, $primary->{id})],
        voters   => [map { $_->{id} } voters_on_duty($snapshot, $primary->{id})],
        semisync => acknowledgements($snapshot, $primary),
    };
    my $half_will_do = $host->{process} eq 'gone' && $plan->{voters}->@* == voters($snapshot, $primary->{id});
    $plan->{votes}    = $request{manual} ? 0 : votes_needed(scalar $plan->{voters}->@*, $half_will_do);
    $plan->{fences}   = [_fences_at_hand($snapshot, $plan, $host)];
    $plan->{warnings} = [version_warnings($snapshot, $plan->{winner}, $primary, followers($snapshot, $primary->{id}))];

    my @rules = (\&_no_candidate, \&_other_writer, \&_clustered, \&_no_fence);
    push @rules, \&_paused, \&_cooldown, \&_no_quorum if !$request{manual};
    push @rules, \&_no_binlog, \&_interim_primary if !$request{accept_loss};
    push @rules, \&_lone_acker, \&_too_much_loss
        if !$request{accept_loss} && !($host->{binlog} && $host->{binlog_whole});
    $plan->{refusals} = [map { $_->($snapshot, $primary, $plan, \%request) } @rules];
    return $plan;
}

# Two managers cannot both hold more than half. Half will do for a primary whose process was seen gone.
sub votes_needed ($voters, $half_will_do) {
    return !$voters ? 0 : $half_will_do ? int(($voters + 1) / 2) : int($voters / 2) + 1;
}

sub _fences_at_hand ($snapshot, $plan, $host) {
    return (
        $host->{process} eq 'gone' || $host->{can_kill} ? 'process_gone'  : (),
        $host->{answers}                                ? 'demoted'       : (),
        $plan->{semisync}{fences}                       ? 'ackers_frozen' : (),
        $snapshot->{settings}{power_off}                ? 'powered_off'   : (),
        $snapshot->{memory}{guard}                      ? 'lease_expired' : (),
    );
}

sub _refusal ($code, $text) { return { code => $code, text => $text } }

sub _no_candidate ($snapshot, $primary, $plan, $request) {
    return if $plan->{winner};
    my $why = $plan->{passed_over};
    return _refusal(no_candidate => "$request->{to} cannot be promoted: "
            . ($why->{ $request->{to} } // 'it is the failed primary'))
        if $request->{to};
    return _refusal(no_candidate => 'no replica can be promoted: '
            . join('; ', map { "$_: $why->{$_}" } sort keys %$why)
            . q{. Bring one back, and run 'regent failover'; or start the primary, and run 'regent reopen'});
}

# A writable replica that has just been stopped may be a promotion whose clients have yet to come. Beside a primary
# that was closed, a stopped channel may be all that another manager's switch has yet to remove.
sub _other_writer ($snapshot, $primary, $plan, $request) {
    my $was_closed = !($snapshot->{memory}{was_open} // 1);
    my @stopped =
        grep { !$_->{read_only} && is_stopped($_) && !$request->{underway} } followers($snapshot, $primary->{id});
    my @reopened =
        grep { $_ != $primary && is_deposed($snapshot, $_->{id}) && can_commit($_) } $snapshot->{servers}->@*;
    my @suspects =
        (other_writers($snapshot, $primary->{id}), @reopened, grep { $was_closed || _was_just_stopped($_) } @stopped);
    my $other  = (first { $_->{id} ne ($request->{to} // '') || !$_->{channel} } @suspects) // return;
    my $remedy = $other->{channel} ? "or run 'regent failover --to $other->{id}'" : 'or attach the replicas to it';
    return _refusal(other_writer =>
            "$other->{id} is writable and does not replicate, so it may already be a primary. Make it read-only, $remedy"
    );
}

sub _was_just_stopped ($row) {
    my $before = ($row->{remembered} // {})->{channel};
    return
           $before
        && $before->{applier} eq 'running'
        && !has_restarted($row)
        && !$row->{no_master}
        && !$row->{channel}{on_feed};
}

sub _interim_primary ($snapshot, $primary, $plan, $request) {
    return if $request->{underway};
    my $row = (first { $_->{id} ne ($request->{to} // '') } interim_primaries($snapshot, $primary->{id})) // return;
    return _refusal(
        other_writer => "$row->{id} has stopped replicating and taken writes, so it may have been promoted by hand."
            . q{ If so, make it writable; if not, run 'regent failover --accept-loss'});
}

sub _no_binlog ($snapshot, $primary, @) {
    return if known($primary)->{log_bin} // 1;
    return _refusal(no_binlog => "$primary->{id} was started without log_bin, so no replica has what it wrote since."
            . q{ Turn it on and reseed the replicas, or run 'regent failover --accept-loss'});
}

sub _clustered ($snapshot, @) {
    my $member = first { $_->{clustered} } $snapshot->{servers}->@*;
    return if !$member;
    return _refusal(clustered =>
            "$member->{id} belongs to $member->{clustered}, which elects its own writers. Regent manages plain replication only"
    );
}

sub _no_fence ($snapshot, $primary, $plan, $) {
    return if !$snapshot->{settings}{require_fence} || grep { $_ ne 'lease_expired' } $plan->{fences}->@*;
    return _refusal(no_fence =>
            "require_fence is set, and nothing can prove that $primary->{id} takes no writes. Stop it, or set shutdown_script."
            . q{ If you know that it is off, set require_fence=0 and send the monitor SIGHUP; without one, run 'regent failover'}
    );
}

sub _paused ($snapshot, @) {
    my $paused = $snapshot->{memory}{paused};
    return if !$paused || $paused->{until} && $paused->{until} <= $snapshot->{time};
    return _refusal(paused => 'Regent is paused'
            . ($paused->{reason} ? " ($paused->{reason})" : '')
            . q{. 'regent resume' ends that});
}

sub _cooldown ($snapshot, @) {
    my ($previous, $cooldown) = ($snapshot->{memory}{last_failover}, $snapshot->{settings}{failover_cooldown});
    return if !$previous || !$cooldown || $snapshot->{time} >= $previous + $cooldown;
    return _refusal(
        cooldown => "the last failover was less than $cooldown s ago (failover_cooldown), and the same cause may"
            . q{ crash each new primary. Once that cause is gone, run 'regent resume'});
}

sub _no_quorum ($snapshot, $primary, $plan, $) {
    my $held = grep { row_of($snapshot, $_)->{locked} } $plan->{voters}->@*;
    return if $held >= $plan->{votes};
    return _refusal(no_quorum =>
            "$held of ${\ scalar $plan->{voters}->@*} replicas can be reached, and a failover needs $plan->{votes}. Bring them"
            . q{ back, mark them ignore_fail=1, or run 'regent failover'});
}

sub _lone_acker ($snapshot, $primary, $plan, $) {
    my $semisync = $plan->{semisync};
    return if !$semisync->{may_hold_alone};
    my $remedy = q{back, or run 'regent failover --accept-loss'};
    return _refusal(lone_acker => join(' and ', $semisync->{doubtful}->@*)
            . " is missing or has restarted, and may have held the only copy of acknowledged writes. Bring it or $primary->{id} $remedy"
    ) if $semisync->{doubtful}->@*;
    my $cause =
        $semisync->{strangers}
        ? 'a semi-sync replica that is not in the config may hold the only copy of acknowledged writes, and go on acknowledging'
        : 'a semi-sync replica has lost its relay log, and no replica has received again the writes that it may have acknowledged';
    return _refusal(lone_acker => "$cause. Bring $primary->{id} $remedy");
}

sub _too_much_loss ($snapshot, $primary, $plan, $request) {
    my ($memory, $limit) = ($snapshot->{memory}, $snapshot->{settings}{max_loss});
    return
           if $limit eq 'off'
        || !$plan->{winner}
        || $plan->{semisync}{proves_nothing_lost}
        || ($memory->{primary} // '') ne $primary->{id};
    my $old = first { $_->[0] <= $memory->{last_contact} - $limit } reverse $memory->{samples}->@*;
    return if !$old;
    my $mark   = $old->[2] // { position => $old->[1] };
    my @others = grep { $_ != $primary && is_up($_) } $snapshot->{servers}->@*;
    return if any { reaches_mark(holding_of($_, $primary->{id}), $mark, known($primary)) } @others;
    return _refusal(max_loss => "more than $limit s of writes would be lost (max_loss): no replica has received up to "
            . position_text($old->[1])
            . q{. Bring the primary's host back, or run 'regent failover --accept-loss'});
}

1;
