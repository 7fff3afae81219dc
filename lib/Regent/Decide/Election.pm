package Regent::Decide::Election;

use v5.26;
use warnings;
use experimental 'signatures';

# Which replica is promoted, and why each of the others is not.

use Exporter 'import';
use List::Util                  qw(any first min);
use Regent::Decide::Containment qw(containment holding_of progress_of);
use Regent::Decide::Evidence 'may_have_holes';
use Regent::Decide::Fitness 'why_not_lead';
use Regent::Decide::Topology qw(errant_transactions followers has_restarted is_deposed is_up known source_of);
use Regent::Decide::Versions 'series_of';
use Regent::Position::File qw(furthest reaches);

our @EXPORT_OK = qw(elect doubt_about_tables);

use constant LARGE_BACKLOG => 100_000_000;

# %request: to (an id), excluded ({ id => reason }), live (the primary still serves events),
# manual (with `to`, a drained one may win), tail (its binlog can be read), lossy (a replica that cannot catch up may still win), any_history (so may one that
# the primary's binlog has left stranded, or whose rewind is not proved).
sub elect ($snapshot, $primary, %request) {
    my @replicas = followers($snapshot, $primary->{id});
    my %context  = (
        %request,
        snapshot => $snapshot,
        primary  => $primary,
        replicas => \@replicas,
        holdings => { map { $_->{id} => holding_of($_, $primary->{id}) } @replicas },
        latest   => furthest(map { progress_of($_) } @replicas)
    );
    my (%passed_over, @eligible);
    for my $row (grep { $_ != $primary } $snapshot->{servers}->@*) {
        my $bar = _bar($row, \%context);
        if ($bar) { $passed_over{ $row->{id} } = $bar; next }
        push @eligible, { row => $row, merits => [_merits($row, \%context)] };
    }

    my $best = shift @eligible // return { passed_over => \%passed_over };
    my @losers;
    for my $rival (@eligible) {
        my $deciding = _deciding($best, $rival);
        ($best, $rival) = ($rival, $best)
            if defined $deciding && $rival->{merits}[$deciding][0] > $best->{merits}[$deciding][0];
        push @losers, $rival;
    }
    for my $loser (@losers) {
        my $deciding = _deciding($best, $loser);
        $passed_over{ $loser->{row}{id} } =
            defined $deciding ? $loser->{merits}[$deciding][1] : 'it comes later in the config';
    }
    return {
        winner      => $best->{row}{id},
        reason      => _reason($best->{row}, \%context, scalar @losers),
        passed_over => \%passed_over
    };
}

# Why a replica's tables may lack what it counts as applied. A restart that no round has looked into counts as a crash.
# MariaDB keeps its GTID position in those same tables, and so fetches again whatever they lose.
sub doubt_about_tables ($snapshot, $row, $restart = { crashed => 1 }) {
    my $marked = $snapshot->{memory}{doubted}{ $row->{id} };
    return $marked if $marked || !has_restarted($row);
    return         if $row->{flavor} eq 'mariadb' && ($row->{channel} // {})->{by_gtid};
    return may_have_holes($row->{remembered}, $restart);
}

sub _bar ($row, $context) {
    my ($snapshot, $primary, $to) = @$context{qw(snapshot primary to)};
    my $channel = $row->{channel};
    return $context->{excluded}{ $row->{id} }                     if $context->{excluded}{ $row->{id} };
    return "$to was asked for"                                    if $to && $to ne $row->{id};
    return "it cannot be reached: $row->{error}"                  if !is_up($row);
    return 'it is a deposed primary'                              if is_deposed($snapshot, $row->{id});
    return "it is drained; 'regent undrain $row->{id}' ends that" if $row->{drained} && !($to && $context->{manual});
    return 'it has been rewound, and its rows are not proved right; --accept-loss promotes it all the same'
        if $snapshot->{memory}{rewinds}{ $row->{id} } && !$context->{any_history};
    return "it does not replicate from $primary->{id}"       if source_of($row) ne $primary->{id};
    return 'it has no_master=1'                              if $row->{no_master};
    return 'its binary log is off'                           if !$row->{log_bin};
    return 'it gives GTIDs of its own to what it replicates' if $channel->{assigns_gtids};
    return "it is delayed by $channel->{delay} s"            if $channel->{delay};
    return "its applier stopped with error $channel->{applier_error}{code}"
        if $channel->{applier_error} && $channel->{applier} ne 'running';
    return
        "the binlog of $primary->{id} was reset or restored after it had stopped receiving; --accept-loss promotes it all the same"
        if $snapshot->{memory}{stranded}{ $row->{id} } && !$context->{any_history};
    return 'this manager does not hold its lock'                       if !$row->{locked};
    return 'it is behind, and without SSH or GTIDs it cannot catch up' if !_can_catch_up($row, $context);
    return $to ? undef : _bar_unless_asked_for($row, $context);
}

sub _bar_unless_asked_for ($row, $context) {
    my ($snapshot, $primary, $channel) = (@$context{qw(snapshot primary)}, $row->{channel});
    return 'it filters what it replicates, unlike another server'
        if $snapshot->{settings}{check_repl_filter}
        && $channel->{filters}
        && any { (known($_)->{channel} // $channel)->{filters} ne $channel->{filters} && !$_->{no_master} }
        $snapshot->{servers}->@*;

    my $oldest = min map { series_of($_) } $row, grep { !$_->{drained} } $context->{replicas}->@*;
    return "it runs $row->{version}, which older replicas cannot follow" if series_of($row) > $oldest;
    return 'it is in another site, and cross_site is off'
        if !$snapshot->{settings}{cross_site} && defined $primary->{site} && ($row->{site} // '') ne $primary->{site};
    return;
}

sub _can_catch_up ($row, $context) {
    return 1 if $context->{live} || $context->{lossy} || $row->{helper} || $row->{channel}{by_gtid};
    return reaches(progress_of($row), $context->{latest});
}

# In order of weight. A higher number is better; the text is for the replica that loses on this point.
sub _merits ($row, $context) {
    my ($snapshot, $primary) = @$context{qw(snapshot primary)};
    my $errant   = errant_transactions($snapshot, $row, $primary);
    my $semisync = known($primary)->{semisync} // {};
    my $behind   = _rivals_with_more($row, $context);
    my $holes    = doubt_about_tables($snapshot, $row);
    my $unfit    = $row->{obstacle} || why_not_lead($row, $context->{replicas});
    return (
        [$holes                                      ? 0 : 1, $holes],
        [$unfit                                      ? 0 : 1, $unfit],
        [$snapshot->{memory}{stranded}{ $row->{id} } ? 0 : 1, q{it follows an earlier history of the primary's binlog}],
        [$errant->is_empty                           ? 1 : 0, 'it has errant transactions: ' . $errant->text],
        [progress_of($row)                           ? 1 : 0, 'it has not connected to the primary since it started'],
        [
            !$context->{tail} || $row->{helper} ? 1 : 0,
            q{without SSH it cannot be given the end of the primary's binlog}
        ],
        [!$semisync->{enabled} || $row->{semisync}{available} ? 1 : 0, 'it lacks the semi-sync source plugin'],
        [($row->{site} // '') eq ($primary->{site} // '')     ? 1 : 0, 'it is in another site'],
        [_has_large_backlog($row, $context)                   ? 0 : 1, 'it has more than 100 MB to apply'],
        [$row->{offline}                                      ? 0 : 1, 'it has offline_mode=ON'],
        [$row->{candidate_master}, 'another server has candidate_master=1'],
        [
            $snapshot->{settings}{latest_priority} && !$context->{live} ? -$behind : 0,
            'another server has received more'
        ],
    );
}

sub _rivals_with_more ($row, $context) {
    my ($holdings, $primary) = ($context->{holdings}, known($context->{primary}));
    return scalar grep { containment($holdings->{ $row->{id} }, $_, $primary)->{answer} eq 'no' } values %$holdings;
}

sub _has_large_backlog ($row, $context) {
    my ($executed, $latest) = ($row->{channel}{executed}, $context->{latest});
    return 0 if !$context->{snapshot}{settings}{check_repl_delay} || !$executed || !$latest;
    return $latest->{pos} - ($executed->{file} eq $latest->{file} ? $executed->{pos} : 0) > LARGE_BACKLOG;
}

sub _deciding ($one, $other) {
    return first { $one->{merits}[$_][0] != $other->{merits}[$_][0] } 0 .. $one->{merits}->$#*;
}

sub _reason ($row, $context, $rivals) {
    return 'it was asked for'                if $context->{to};
    return 'it has candidate_master=1'       if $row->{candidate_master};
    return 'it is the only eligible replica' if !$rivals;
    return 'no replica has received more'    if !$context->{live} && !_rivals_with_more($row, $context);
    return 'it is the first of the best eligible replicas';
}

1;
