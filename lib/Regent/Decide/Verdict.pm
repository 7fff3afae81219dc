package Regent::Decide::Verdict;

use v5.26;
use warnings;
use experimental 'signatures';

# Whether a failover lost anything. `lossless` is said only with one of two proofs.

use Exporter 'import';
use List::Util 'any';
use Regent::Decide::Containment qw(containment has_gtids reaches_mark);
use Regent::Position::File      qw(compare_positions position_text reaches);

our @EXPORT_OK = qw(verdict);

# $record is the failover's journal record.
sub verdict ($record) {
    my ($end, $tail) = @$record{qw(end tail)};
    return _verdict(lost => join '; ', $record->{missing}->@*) if ($record->{missing} // [])->@*;
    return _verdict(
        lost => q{the old primary's binlog goes on from } . position_text($end) . ' to ' . position_text($tail->{to}))
        if $tail && $end && !reaches($end, $tail->{to}) && !$record->{semisync}{proves_nothing_lost};
    return _verdict(unknown => "$record->{winner} has applied all that was found, but $record->{holes}")
        if $record->{holes};

    return _verdict(
        lossless => "the old primary's binlog was read to its end, " . position_text($end) . ', behind the fence')
        if _is_read_to_end($record);
    return _verdict(lossless => 'semi-sync could not have fallen back, and enough of its ackers were frozen')
        if _is_assured($record);

    my $loss = _known_loss($record);
    return _verdict(lost => $loss) if $loss;
    return _verdict(
        unknown => 'nothing is known to be missing after ' . position_text($end) . ', but ' . _doubt($record));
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
