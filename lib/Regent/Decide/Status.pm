package Regent::Decide::Status;

use v5.26;
use warnings;
use experimental 'signatures';

# The cluster's state as `regent status` shows it, with whatever would block a failover now.

use Exporter 'import';
use List::Util 'any';
use Regent::Decide::Failover 'plan_failover';
use Regent::Decide::Holds 'holds';
use Regent::Decide::Lag 'lag_of';
use Regent::Decide::Readiness qw(guarantees hazard_text hazards);
use Regent::Decide::Reopening 'closure_text';
use Regent::Decide::SemiSync 'is_stalled';
use Regent::Decide::Summary 'with_summary';
use Regent::Decide::Topology
    qw(errant_transactions find_primary followers is_deposed is_receiving is_up no_primary_text row_of source_of);
use Regent::Decide::Trouble qw(trouble_with way_back);
use Regent::Decide::Writers 'writes_own';
use Regent::Position::File 'position_text';
use Regent::Util::Json 'boolean';

our @EXPORT_OK = qw(status_of roles_in roles_during rehearse unknown_status);

# The plans for a crash of the server alone, and for the loss of its host; and whether its binlog can be read.
sub rehearse ($snapshot, $primary) {
    my $process = $primary->{helper} && $snapshot->{memory}{processes}{ $primary->{id} };
    my $binlog  = $primary->{helper} && !$primary->{encrypted_logs} && !($primary->{abilities} // {})->{binlog};
    my $then    = is_up($primary) ? _once_learned($snapshot, $primary) : $snapshot;
    my $seen    = row_of($then, $primary->{id});
    my %request = (live => is_up($primary));
    return (
        reads_tail => $binlog,
        crash      => plan_failover(
            $then, $seen, %request,
            host => { process => $process ? 'gone' : 'unknown', binlog => $binlog, binlog_whole => 1 }
        ),
        host_loss => plan_failover($then, $seen, %request, host => { process => 'unknown' }),
    );
}

# When the primary fails, what is seen now will be what is remembered.
sub _once_learned ($snapshot, $primary) {
    my $learned = sub ($row) {
        return $row if !is_up($row);
        return { %$row, remembered => _as_remembered($snapshot, $primary) } if $row == $primary;
        return { %$row, remembered => { %$row, writes_own => writes_own($row) } };
    };
    return { %$snapshot, watched => $primary->{id}, servers => [map { $learned->($_) } $snapshot->{servers}->@*] };
}

# A monitor knows better than one reading how many ackers are strangers.
sub _as_remembered ($snapshot, $primary) {
    return $primary if ($snapshot->{watched} // '') ne $primary->{id} || !$primary->{remembered};
    return {
        %$primary, semisync => { $primary->{semisync}->%*, strangers => $primary->{remembered}{semisync}{strangers} }
    };
}

sub status_of ($snapshot) {
    my ($primary, $why) = find_primary($snapshot);
    my %plan = $primary ? rehearse($snapshot, $primary) : ();
    my @blockers =
          $primary
        ? $plan{crash}{refusals}->@*
        : { code => 'no_primary', text => no_primary_text($why) };
    unshift @blockers, _about_primary($snapshot, $primary) if $primary && is_up($primary);
    push @blockers,
        {
        code => 'unpublished',
        text =>
            "clients may not find $primary->{id}: its address is not published yet. A monitor keeps trying; see its log"
        }
        if $primary && $snapshot->{memory}{unpublished};
    push @blockers, map { { code => $_->{code}, text => hazard_text($_) } } hazards($snapshot, $primary, \%plan)
        if $primary && is_up($primary);
    push @blockers, _about_guard($snapshot, $primary) if $primary && is_up($primary);
    my %blocks = map { $_->{code} => 1 } @blockers;
    return {
        primary            => $primary && $primary->{id},
        primary_healthy    => boolean($primary && is_up($primary) && !$primary->{read_only}),
        candidate          => $primary && $plan{crash}{winner},
        blockers           => \@blockers,
        host_loss_blockers => [grep { !$blocks{ $_->{code} } } $primary ? $plan{host_loss}{refusals}->@* : ()],
        servers            => [map { _server($snapshot, $_, $primary // {}) } $snapshot->{servers}->@*],
        guarantees         => $primary ? guarantees($snapshot, $primary, \%plan) : {},
        holds              => [holds($snapshot)],
        promotion          => $snapshot->{memory}{number},
        $snapshot->{memory}->%{qw(schedule last_failover loss)},
    };
}

# Only a monitor arms it, and a pause disarms it.
sub _about_guard ($snapshot, $primary) {
    return if !$snapshot->{settings}{self_fence} || $snapshot->{memory}{guard} || !$snapshot->{watched};
    return if any { $_->{kind} eq 'pause' } holds($snapshot);
    return {
        code => 'unguarded',
        text =>
            "self_fence is set, and the guard is not armed, so $primary->{id} would not close itself if it were cut off."
            . q{ It needs SSH to that host, and two direct replicas. See 'regent check'}
    };
}

sub _about_primary ($snapshot, $primary) {
    return { code => 'closed', text => closure_text($snapshot, $primary) } if $primary->{read_only};
    return                                                                 if !is_stalled($primary);
    my ($idle) = map { $_->{id} } grep { !is_receiving($_) && !$_->{drained} } followers($snapshot, $primary->{id});
    $idle //= 'SERVER';
    return {
        code => 'stalled',
        text => "$primary->{id} is stalled: each commit waits for replicas to acknowledge it, and too few do."
            . " 'regent rejoin $idle' attaches one; 'regent reopen' lets it commit with fewer until they are back"
    };
}

# For load balancers: is_primary and is_replica, or undef where Regent cannot tell. A server that only the manager
# has lost may be serving its clients well.
sub roles_in ($snapshot) {
    my ($primary) = find_primary($snapshot);
    return map {
        my $channel = $_->{channel};
        my $is_serving =
               $channel
            && $channel->{applier} eq 'running'
            && $channel->{receiver} eq 'running'
            && !$_->{drained}
            && !$snapshot->{memory}{rewinds}{ $_->{id} };
        +{
            $_->%{qw(id section)},
            is_primary => !$primary ? undef : $_ != $primary ? 0 : is_up($_) ? 1 - $_->{read_only} : undef,
            is_replica => !$primary
                || !is_up($primary) ? undef : $_ != $primary && $is_serving && !is_deposed($snapshot, $_->{id}) ? 1 : 0,
            lag_of($snapshot, $_, $primary // {}),
        };
    } $snapshot->{servers}->@*;
}

# Until an operation opens its winner, only the old primary's place is in question.
sub roles_during ($record, @servers) {
    my $is_leaving = $record->{opened} || $record->{kind} eq 'failover' && $record->{winner};
    return map {
        my $is_old = $_->{id} eq ($record->{primary} // '');
        +{
            $_->%{qw(id section)},
            is_primary => $record->{opened} && $_->{id} eq $record->{winner} ? 1 : $is_old && $is_leaving ? 0 : undef
        };
    } @servers;
}

sub unknown_status ($name, $state, $why) {
    return with_summary({
        cluster            => $name,
        ok                 => boolean(0),
        primary            => undef,
        primary_healthy    => boolean(0),
        servers            => [],
        host_loss_blockers => [],
        holds              => [],
        blockers           => [{ code => $state =~ tr/ /_/r, text => $why }],
        monitor            => { state => $state }
    });
}

sub _server ($snapshot, $row, $primary) {
    my ($channel, $is_primary) = ($row->{channel}, $row == $primary);
    my $role =
          $is_primary                       ? 'primary'
        : is_deposed($snapshot, $row->{id}) ? 'deposed'
        : $channel                          ? 'replica'
        : is_up($row)                       ? 'standalone'
        :                                     'unknown';
    return {
        $row->%{qw(id section version)},
        role     => $role,
        state    => _state($row, $is_primary),
        source   => source_of($row) || undef,
        position => is_up($row)
        ? position_text($channel && !$is_primary ? $channel->{executed} : $row->{binlog})
        : undef,
        gtids => $row->{gtids},
        lag_of($snapshot, $row, $primary),
        read_only     => is_up($row) ? boolean($row->{read_only})               : undef,
        semisync      => is_up($row) ? _semisync($row->{semisync}, $is_primary) : undef,
        semisync_text => is_up($row) ? _semisync_text($row, $is_primary)        : undef,
        error         => $channel && ($channel->{applier_error} // $channel->{receiver_error} // {})->{text},
        drained       => boolean($row->{drained}),
        trouble       => scalar trouble_with($snapshot, $row, $primary),
        notes         => [_notes($snapshot, $row, $primary)],
    };
}

sub _state ($row, $is_primary) {
    return $row->{state}                                if !is_up($row);
    return 'stalled'                                    if $is_primary && is_stalled($row);
    return $row->{read_only} ? 'read-only' : 'writable' if $is_primary || !$row->{channel};
    my $channel = $row->{channel};
    return
          $channel->{applier} ne 'running'  ? 'stopped'
        : $channel->{receiver} eq 'running' ? 'replicating'
        :                                     $channel->{receiver};
}

sub _semisync ($semisync, $is_primary) {
    return $semisync->{acknowledges} ? 'acker' : 'off' if !$is_primary;
    return
         !$semisync->{enabled} ? 'off'
        : $semisync->{active}  ? "$semisync->{clients} of $semisync->{acks}"
        :                        'fell back';
}

sub _semisync_text ($row, $is_primary) {
    my $semisync = $row->{semisync};
    return !$semisync->{acknowledges} ? 'off' : is_receiving($row) ? 'acknowledges' : 'not connected' if !$is_primary;
    return _semisync($semisync, 1) if !$semisync->{enabled} || !$semisync->{active};
    return "waits for $semisync->{acks} of $semisync->{clients}";
}

sub _notes ($snapshot, $row, $primary) {
    return ($row->{drained} ? 'drained' : (), $row->{error}) if !is_up($row);
    my $channel = $row->{channel};
    my $errant  = $channel && $primary->{id} && $row != $primary && errant_transactions($snapshot, $row, $primary);
    return (
        grep({ $row->{$_} } qw(drained candidate_master no_master ignore_fail)),
        !$channel || $row == $primary
        ? ()
        : (
            $row->{read_only}                         ? ()                            : 'writable',
            $channel->{delay}                         ? "delayed $channel->{delay} s" : (),
            source_of($row) ne ($primary->{id} // '') ? 'follows ' . source_of($row)  : (),
            map { $channel->{"${_}_error"} ? "$_ error " . $channel->{"${_}_error"}{code} : () } qw(receiver applier),
        ),
        $snapshot->{memory}{stranded}{ $row->{id} } ? 'follows an earlier history of the binlog' : (),
        $snapshot->{memory}{doubted}{ $row->{id} } // (),
        $row == $primary              ? ()                        : way_back($snapshot, $row),
        $errant && !$errant->is_empty ? 'errant ' . $errant->text : (),
    );
}

1;
