package Regent::Decide::Reopening;

use v5.26;
use warnings;
use experimental 'signatures';

# Whether a closed primary may be opened. A bar holds against anyone. A doubt is proof that is lacking: it stops a
# monitor, and an operator may take its risk with `regent reopen`.

use Exporter 'import';
use Regent::Decide::Diagnosis 'diagnose_restart';
use Regent::Decide::Failover 'votes_needed';
use Regent::Decide::SemiSync qw(ackers_lacking is_stalled);
use Regent::Decide::Topology
    qw(followers has_restarted interim_primaries is_up loyal_voters other_writers source_of voters_on_duty);

our @EXPORT_OK = qw(why_not_reopen bar_to_reopening doubts_about_reopening plan_reopening closure_text);

use constant {
    SECOND_WRITER => 'If a server out of reach has been promoted, there will be two writers',
    LOST_WRITES   => 'What only that server has will be lost, and it will then need a reseed',
};

# For a monitor.
sub why_not_reopen ($snapshot, $primary) {
    my ($doubt) = doubts_about_reopening($snapshot, $primary);
    return bar_to_reopening($snapshot, $primary) // ($doubt && _with_command($doubt->{text}, $doubt));
}

sub bar_to_reopening ($snapshot, $row) {
    my ($writer) = other_writers($snapshot, $row->{id});
    return "$writer->{id} is writable, and may have been promoted by hand. If it was not, make it read-only" if $writer;
    my ($interim) = interim_primaries($snapshot, $row->{id});
    return if !$interim;
    return "$interim->{id} has stopped replicating and taken writes. Make writable the one that is to be the primary";
}

# A majority that still follows it shows that nobody has been promoted in its place.
sub doubts_about_reopening ($snapshot, $primary) {
    my @voters = voters_on_duty($snapshot, $primary->{id});
    my $loyal  = loyal_voters($snapshot, $primary->{id});
    my $needed = votes_needed(scalar @voters, 0);
    my @absent = map { $_->{id} } grep { !is_up($_) } @voters;
    my $away   = @absent ? ' (' . join(' and ', @absent) . ' cannot be reached)' : '';
    my @doubts;
    push @doubts,
        _doubt(no_quorum => "$loyal of " . @voters . " replicas follow it, and that takes $needed$away", SECOND_WRITER)
        if $loyal < $needed;
    push @doubts, map {
        _doubt(
            may_have_more => "$_ cannot be reached, and may have more than the primary's binlog still holds",
            LOST_WRITES
        )
    } _may_have_lost($primary) ? @absent : ();
    my $winner = $snapshot->{memory}{may_be_open} // '';
    push @doubts, map {
        _doubt(
            given_up => "$_ cannot be reached, and an operation that was given up may have opened it",
            SECOND_WRITER
        )
    } grep { $_ eq $winner } map { $_->{id} } grep { !is_up($_) } $snapshot->{servers}->@*;
    return @doubts;
}

# MariaDB with semi-sync cuts its binlog back when it recovers.
sub _may_have_lost ($primary) {
    return $primary->{sync_binlog} != 1 || $primary->{flavor} eq 'mariadb' && $primary->{semisync}{acknowledges};
}

sub _doubt ($code, $text, $risk) { return { code => $code, text => $text, remedy => $risk } }

sub _with_command ($text, @doubts) {
    my %is_told;
    return join '. ', $text, q{'regent reopen' opens it on your word},
        grep { !$is_told{$_}++ } map { $_->{remedy} } @doubts;
}

# For `status`, about a primary that is read-only.
sub closure_text ($snapshot, $primary) {
    my $bar    = bar_to_reopening($snapshot, $primary);
    my @doubts = doubts_about_reopening($snapshot, $primary);
    return "$primary->{id} stays read-only: $bar"                  if $bar;
    return "$primary->{id} is read-only. 'regent reopen' opens it" if !@doubts;
    return _with_command("$primary->{id} stays read-only: " . join('; ', map { $_->{text} } @doubts), @doubts);
}

# For an operator who wants $row open. $primary is the one that the servers show, if they show one.
# $restart comes from Regent::Observe::Restart.
sub plan_reopening ($snapshot, $row, $primary, $restart) {
    my $refusal = _why_not_this_one($snapshot, $row, $primary) // bar_to_reopening($snapshot, $row)
        // _who_has_more($snapshot, $row, $restart);
    return { primary => $row->{id}, refusals => [{ code => 'cannot_reopen', text => $refusal }] } if $refusal;

    my $diagnosis  = diagnose_restart($snapshot, $row, $restart);
    my $has_run_on = !$row->{read_only} && !has_restarted($row);
    my @doubts     = grep { $_->{code} ne 'may_have_more' || !$has_run_on } doubts_about_reopening($snapshot, $row);
    push @doubts, _doubt(rewound => $diagnosis->{reason}, 'Writes that it once had may be lost')
        if $diagnosis->{fail_over};
    push @doubts,
        _doubt(
        successor => "$primary->{id} was the primary after it",
        'What that server took is lost; if it still runs, there will be two writers'
        ) if $primary && $primary != $row;
    push @doubts,
        _doubt(
        few_ackers => 'too few semi-sync replicas follow it, so it will wait for fewer until they are back',
        'Meanwhile the loss of its host can lose writes'
        ) if ackers_lacking($snapshot, $row, _wanted_semisync($snapshot, $row));
    return { primary => $row->{id}, refusals => [], warnings => \@doubts, actions => ["let $row->{id} take writes"] };
}

sub _wanted_semisync ($snapshot, $row) {
    return ($snapshot->{memory}{closed} // $row->{remembered} // {})->{semisync} // $row->{semisync};
}

sub _why_not_this_one ($snapshot, $row, $primary) {
    my ($id, $memory) = ($row->{id}, $snapshot->{memory});
    return "the reseed of $id was interrupted, so it may hold no usable data. Bring the primary back"
        if ($memory->{deposed}{$id} // {})->{reseeding};
    if ($primary && $primary != $row) {
        return "the primary is $primary->{id}. To move it, run 'regent switch --to $id'" if is_up($primary);
        return "the primary is $primary->{id}, and it has replicas. Run 'regent failover'"
            if followers($snapshot, $primary->{id});
        return;
    }
    return "$id replicates from ${\ source_of($row)}. Run 'regent reopen ${\ source_of($row)}'"
        if !$primary && $row->{channel};
    return
           $row->{read_only}
        || is_stalled($row)
        || ackers_lacking($snapshot, $row, $row->{semisync}) ? undef : "$id takes writes already";
}

# A server that can be reached is no risk to take: what it has can still be saved.
sub _who_has_more ($snapshot, $row, $restart) {
    my $in_reach  = { %$snapshot, servers => [grep { is_up($_) } $snapshot->{servers}->@*] };
    my $diagnosis = diagnose_restart($in_reach, $row, $restart);
    return if !$diagnosis->{fail_over} || $diagnosis->{is_suspicion};
    return "$row->{id} stays read-only: $diagnosis->{reason}. 'regent failover' promotes the server that has most";
}

1;
