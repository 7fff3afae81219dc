package Regent::Decide::Summary;

use v5.26;
use warnings;
use experimental 'signatures';

# The one judgement of a cluster that `status`, the page and the lists show: its state, the reason, and what to type.

use Exporter 'import';
use List::Util 'first';
use List::UtilsBy 'sort_by';

our @EXPORT_OK = qw(with_summary trouble_first);

# critical: clients cannot write, or writes were lost; warning: a failover would not work; notice: it would, but look.
my %RANK = (critical => 0, warning => 1, notice => 2, ok => 3);

my %MOVING = (
    failover => [critical => 'failing over'],
    switch   => [warning  => 'switching'],
    reopen   => [critical => 'reopening']
);

# Adds `summary`: { level, state, reason, next, runbook }, where the last is an entry of docs/runbook.md; and `trouble`,
# which is the reason if anything is amiss.
sub with_summary ($status) {
    my ($level, $state, $why, $next) = _judge($status);
    my ($named) = $why->{text} =~ /'(regent [^']+)'/;
    return {
        %$status,
        summary => {
            level   => $level,
            state   => $state,
            reason  => $why->{text},
            next    => $named // $next,
            runbook => $why->{code}
        },
        trouble => $level eq 'ok' ? undef : $why->{text}
    };
}

sub trouble_first (@statuses) {
    my @sorted = sort_by { "$RANK{ $_->{summary}{level} } $_->{cluster}" } @statuses;
    return @sorted;
}

sub _why ($code, $text) { return { code => $code, text => $text } }

sub _blocker ($status, $code) {
    return first { $_->{code} eq $code } $status->{blockers}->@*;
}

# The first that applies: a level, a state, the reason, and the command to type if the reason names none.
sub _judge ($status) {
    for my $rule (\&_about_writing, \&_about_loss, \&_about_readiness, \&_about_the_rest) {
        my @judgement = $rule->($status);
        return @judgement if @judgement;
    }
    return (ok => 'ready', _why(undef, "a failover would promote $status->{candidate}"));
}

sub _about_writing ($status) {
    my $monitor   = $status->{monitor};
    my $diagnosis = $monitor->{diagnosis} && "$monitor->{diagnosis}{name}: $monitor->{diagnosis}{reason}";
    return (critical => 'unknown', $status->{blockers}[0], 'regent check') if !$status->{servers}->@*;
    return (
        $MOVING{ $monitor->{state} }->@*,
        _why(waiting_operation => 'it is at step ' . ($monitor->{step} // 'lock')),
        'regent status'
    ) if $MOVING{ $monitor->{state} };
    my $refusal = _blocker($status, 'refused');
    return (critical => 'no primary', _why(_cause_of_refusal($status), $refusal->{text}), 'regent failover')
        if $refusal;
    return (critical => 'no primary', _why_no_primary($status, $diagnosis), 'regent failover --dry-run')
        if !$status->{primary_healthy};
    return (critical => 'stalled', _blocker($status, 'stalled')) if _blocker($status, 'stalled');
    return                                                       if !$diagnosis;
    return (critical => 'in doubt', _why(stall => $diagnosis), 'regent check')
        if $monitor->{diagnosis}{name} eq 'stalled';
    return (warning => 'in doubt', _why(diagnosis => $diagnosis), 'regent check');
}

sub _cause_of_refusal ($status) {
    my $cause = first { $_->{code} ne 'refused' } $status->{blockers}->@*;
    return $cause ? $cause->{code} : 'refused';
}

sub _why_no_primary ($status, $diagnosis) {
    my $primary = first { $_->{role} eq 'primary' } $status->{servers}->@*;
    my $blocker = $status->{blockers}[0];
    return $blocker if !$primary || $primary->{state} eq 'read-only';
    my @reasons = ("$primary->{id} cannot be reached", $diagnosis // (), $blocker ? $blocker->{text} : ());
    return _why($blocker ? $blocker->{code} : 'diagnosis', join '; ', @reasons);
}

sub _about_loss ($status) {
    my $loss = $status->{loss} // return;
    my $size = $loss->{size}   // 'an unknown number of transactions';
    return (
        critical => 'writes were lost',
        _why(lost => "a failover lost $size: $loss->{reason}"), "regent history $loss->{operation}"
    );
}

sub _about_readiness ($status) {
    my ($monitor, $blocker) = ($status->{monitor}, $status->{blockers}[0]);
    return (
        warning => 'not watched',
        _why(not_running => "the monitor is $monitor->{state}, so nothing is failed over"), 'regent monitor'
    ) if !$monitor->{pid};
    return (warning => 'not ready', $blocker, 'regent check') if $blocker;
    return (
        notice => 'standing by',
        _why(standby => 'another manager is in charge' . ($monitor->{leader} ? ": $monitor->{leader}" : ''))
    ) if $monitor->{state} eq 'standby';
    return if $status->{ok};
    return (warning => 'starting', _why(undef, 'the monitor has yet to take charge'), 'regent status');
}

sub _about_the_rest ($status) {
    my $unwell = first { $_->{trouble} } $status->{servers}->@*;
    return (notice => 'ready, with a warning', _why(server => "$unwell->{id} $unwell->{trouble}"), 'regent check')
        if $unwell;
    my $warning = ($status->{warnings} // [])->[0];
    return (notice => 'ready, with a warning', $warning, 'regent check') if $warning;
    my $roll = first { $_->{kind} eq 'roll' } $status->{holds}->@*;
    return (notice => 'rolling', _why(undef, $roll->{reason})) if $roll && $status->{monitor}{is_rolling};
    return (notice => 'ready, with a warning', _why(roll => "a roll has stopped: $roll->{reason}"), $roll->{goes_on})
        if $roll;
    my $drain = (first { $_->{kind} eq 'drain' } $status->{holds}->@*) // return;
    return (notice => 'in maintenance', _why(drained => "$drain->{server} is drained"), $drain->{lift});
}

1;
