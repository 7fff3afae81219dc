package Regent::Decide::Summary;

use v5.26;
use warnings;
use experimental 'signatures';

# The one judgement of a cluster that `status`, the page and the lists show: its state, the reason, and what to type.

use Exporter 'import';
use List::Util 'first';
use List::UtilsBy 'sort_by';

our @EXPORT_OK = qw(with_summary trouble_first);

# critical: clients cannot write, or may not; warning: a failover would not work; notice: it would, but look.
my %RANK = (critical => 0, warning => 1, notice => 2, ok => 3);

my %MOVING = (failover => 'failing over', switch => 'switching', reopen => 'reopening');

# Adds `summary`: { level, state, reason, next }, and `trouble`, which is the reason if anything is amiss.
sub with_summary ($status) {
    my ($level, $state, $reason, $next) = _judge($status);
    my ($named) = ($reason // '') =~ /'(regent [^']+)'/;
    return {
        %$status,
        summary => { level => $level, state => $state, reason => $reason, next => $named // $next },
        trouble => $level eq 'ok' ? undef : $reason
    };
}

sub trouble_first (@statuses) {
    my @sorted = sort_by { "$RANK{ $_->{summary}{level} } $_->{cluster}" } @statuses;
    return @sorted;
}

sub _judge ($status) {
    my ($monitor, $blocker) = ($status->{monitor}, $status->{blockers}[0]);
    my $diagnosis = $monitor->{diagnosis} && "$monitor->{diagnosis}{name}: $monitor->{diagnosis}{reason}";
    my $refusal   = first { $_->{code} eq 'refused' } $status->{blockers}->@*;
    return (critical => 'unknown',                    $blocker->{text}, 'regent check') if !$status->{servers}->@*;
    return (warning  => $MOVING{ $monitor->{state} }, "it is at step " . ($monitor->{step} // 'lock'), 'regent status')
        if $MOVING{ $monitor->{state} };
    return (critical => 'no primary', $refusal->{text},                     'regent failover') if $refusal;
    return (critical => 'no primary', _why_no_primary($status, $diagnosis), 'regent failover --dry-run')
        if !$status->{primary_healthy};

    my $stall = first { $_->{code} eq 'stalled' } $status->{blockers}->@*;
    return (critical => 'stalled', $stall->{text}) if $stall;
    return (($diagnosis =~ /\Astalled/ ? 'critical' : 'warning') => 'in doubt', $diagnosis, 'regent check')
        if $diagnosis;
    return (warning => 'not watched', "the monitor is $monitor->{state}, so nothing is failed over", 'regent monitor')
        if !$monitor->{pid};
    return (warning => 'not ready', $blocker->{text}, 'regent check') if $blocker;
    return (
        notice => 'standing by',
        'another manager is in charge' . ($monitor->{leader} ? ": $monitor->{leader}" : '')
    ) if $monitor->{state} eq 'standby';
    return (warning => 'starting', 'the monitor has yet to take charge', 'regent status') if !$status->{ok};
    return _judge_ready($status);
}

sub _why_no_primary ($status, $diagnosis) {
    my $primary = first { $_->{role} eq 'primary' } $status->{servers}->@*;
    return $status->{blockers}[0]{text} if !$primary || $primary->{state} eq 'read-only';
    my $blocker = $status->{blockers}[0];
    return
          "$primary->{id} cannot be reached"
        . ($diagnosis ? "; $diagnosis"       : '')
        . ($blocker   ? "; $blocker->{text}" : '');
}

sub _judge_ready ($status) {
    my $unwell = first { $_->{trouble} } $status->{servers}->@*;
    return (notice => 'ready, but look', "$unwell->{id} $unwell->{trouble}", 'regent check') if $unwell;
    my $warning = ($status->{warnings} // [])->[0];
    return (notice => 'ready, but look', $warning->{text}, 'regent check') if $warning;
    my $roll = first { $_->{kind} eq 'roll' } $status->{holds}->@*;
    return (notice => 'rolling', $roll->{reason}) if $roll && $status->{monitor}{is_rolling};
    return (notice => 'ready, but look', "a roll has stopped: $roll->{reason}", 'regent roll') if $roll;
    my $drain = first { $_->{kind} eq 'drain' } $status->{holds}->@*;
    return (notice => 'in maintenance', "$drain->{server} is drained", $drain->{lift}) if $drain;
    return (ok => 'ready', "a failover would promote $status->{candidate}");
}

1;
