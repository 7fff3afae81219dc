package Regent::Decide::Verdict;

use v5.26;
use warnings;
use experimental 'signatures';

# Whether a failover lost anything. `lossless` is said only with one of two proofs.

use Exporter 'import';
use List::Util                  qw(any max);
use Regent::Decide::Containment qw(containment has_gtids reaches_mark);
use Regent::Decide::Election 'doubt_about_tables';
use Regent::Decide::Topology qw(interim_primaries row_of);
use Regent::Position 'gtids';
use Regent::Position::File qw(compare_positions position_text reaches);
use Regent::Util::Printable 'counted';

our @EXPORT_OK = qw(verdict doubt_about_winner size_of_loss);

# $record is the failover's journal record.
sub verdict ($record) {
    my $verdict = _judge($record);
    return $verdict->{name} eq 'lost'
        ? { %$verdict, size => scalar size_of_loss($record, $record->{last_seen}) }
        : $verdict;
}

# In words, if it can be told. $old is the old primary's row.
sub size_of_loss ($record, $old) {
    my $count =
           has_gtids($old)
        && $old->{flavor} eq ($record->{flavor} // '')
        && gtids($old, $old->{gtids})->lead_over(gtids($old, $record->{gtids}));
    return 'at least ' . counted($count, 'transaction') if $count;
    my $end   = $record->{end} // return;
    my $bytes = max 0, map { $_->{pos} - $end->{pos} } grep { $_ && $_->{file} eq $end->{file} } $old->{binlog},
        ($record->{tail} // {})->{to};
    return $bytes ? "at least $bytes bytes of binlog" : undef;
}

sub _judge ($record) {
    my ($end, $tail) = @$record{qw(end tail)};
    return _verdict(lost => join '; ', $record->{missing}->@*) if ($record->{missing} // [])->@*;
    return _verdict(
        lost => q{the old primary's binlog goes on from } . position_text($end) . ' to ' . position_text($tail->{to}))
        if $tail && $end && !reaches($end, $tail->{to}) && !$record->{semisync}{proves_nothing_lost};
    my $doubt = $record->{holes} // _doubt_about_binlog($record);
    return _verdict(unknown => "$record->{winner} has applied all that was found, but $doubt") if $doubt;

    return _verdict(
        lossless => "the old primary's binlog was read to its end, " . position_text($end) . ', behind the fence')
        if _is_read_to_end($record);
    return _verdict(lossless =>
            'semi-sync could not have fallen back, so each acknowledged write was on a replica that Regent read')
        if _is_assured($record);

    my $loss = _known_loss($record);
    return _verdict(lost => $loss) if $loss;
    return _verdict(
        unknown => 'nothing is known to be missing after ' . position_text($end) . ', but ' . _doubt($record));
}

# Why the winner may lack something even when it has applied everything.
sub doubt_about_winner ($snapshot, $winner_id, $primary_id) {
    my $winner = row_of($snapshot, $winner_id);
    return "it filters what it replicates ($winner->{channel}{filters})" if $winner->{channel}{filters};
    return 'it has been rewound, and its rows are not proved right'      if $snapshot->{memory}{rewinds}{$winner_id};
    my ($interim) = grep { $_ != $winner } interim_primaries($snapshot, $primary_id);
    return $interim ? "$interim->{id} has taken writes of its own" : scalar doubt_about_tables($snapshot, $winner);
}

# Both proofs speak only of what went through the binlog that the replicas follow. Every start begins a new file.
sub _doubt_about_binlog ($record) {
    my ($seen, $tail) = @$record{qw(last_seen tail)};
    return "$record->{primary} ran without a binary log" if !($seen->{log_bin} // 1);
    return "$record->{primary} filters what it logs"     if $seen->{binlog_filters};
    return if !$record->{host}{ran_again} || !$tail || !$tail->{to} || !$seen->{binlog};
    return if $tail->{to}{file} ne $seen->{binlog}{file};
    return "$record->{primary} has run again since it was last seen, and not with that binlog";
}

sub _is_stopped ($record) {
    return any { $_->{stops_binlog} } $record->{fences}->@*;
}

# After a reboot, all rests on sync_binlog=1, which may have been changed while nobody watched.
sub _is_read_to_end ($record) {
    my ($end, $tail, $host) = @$record{qw(end tail host)};
    return 0 if !_is_stopped($record) || !$tail || !$tail->{complete};
    return 0 if !$host->{binlog_whole} || $host->{rebooted} && !$record->{watched};
    return reaches($tail->{to}, $record->{last_seen}{binlog}) && !compare_positions($tail->{to}, $end);
}

sub _winner ($record) { return { position => $record->{end}, $record->%{qw(flavor gtids)} } }

sub _is_assured ($record) {
    return 0 if !$record->{semisync}{proves_nothing_lost};
    return reaches_mark(_winner($record), $record->{assured} // { position => $record->{assured_from} },
        $record->{last_seen});
}

# A later file may be no more than a rotation.
sub _known_loss ($record) {
    my ($end, $seen) = @$record{qw(end last_seen)};
    my $is_same_file = $end && $seen->{binlog} && $seen->{binlog}{file} eq $end->{file};
    my $written =
        { $seen->%{qw(flavor gtids)}, complete => has_gtids($seen), position => $is_same_file && $seen->{binlog} };
    my $missing = containment({ _winner($record)->%*, complete => 1 }, $written, $seen)->{missing};
    return $missing && "the old primary had $missing, which the new one lacks";
}

sub _doubt ($record) {
    my $tail = $record->{tail};
    return q{the old primary's binlog could not be read}                             if !$tail;
    return "the old primary's binlog could not be read to its end: $tail->{problem}" if $tail->{problem};
    return 'the old primary may have gone on writing'                                if !_is_stopped($record);
    return q{a reboot may have cut the old primary's binlog short};
}

sub _verdict ($name, $reason) { return { name => $name, reason => $reason } }

1;
