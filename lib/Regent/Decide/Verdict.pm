package Regent::Decide::Verdict;

use v5.26;
use warnings;
use experimental 'signatures';

# Whether a failover lost anything. `lossless` is said only with one of two proofs.

use Exporter 'import';
use List::Util 'any';
use Regent::Position 'gtids';
use Regent::Position::File qw(position_text reaches);

our @EXPORT_OK = qw(verdict);

# $record is the failover's journal record.
sub verdict ($record) {
    my ($end, $seen, $tail) = @$record{qw(end last_seen tail)};
    return _verdict(lost => join '; ', $record->{missing}->@*) if ($record->{missing} // [])->@*;

    return _verdict(
        lost => q{the old primary's binlog goes on from } . position_text($end) . ' to ' . position_text($tail->{to}))
        if $tail && $end && !reaches($end, $tail->{to}) && !$record->{semisync}{proves_nothing_lost};

    my $stopped = any { $_->{stops_binlog} } $record->{fences}->@*;
    return _verdict(
        lossless => "the old primary's binlog was read to its end, " . position_text($end) . ', behind the fence')
        if $stopped
        && $tail
        && $tail->{complete}
        && $record->{host}{binlog_whole}
        && reaches($tail->{to}, $seen->{binlog})
        && reaches($tail->{to}, $end)
        && reaches($end,        $tail->{to});

    return _verdict(lossless => 'semi-sync could not have fallen back, and enough of its ackers were frozen')
        if $record->{semisync}{proves_nothing_lost} && reaches($end, $record->{assured_from});

    my $lacking =
        $seen->{flavor} && gtids($seen, $seen->{gtids})->written_by($seen)->minus(gtids($seen, $record->{gtids}));
    return _verdict(lost => 'the old primary had ' . $lacking->text . ', which the new one lacks')
        if $lacking && !$lacking->is_empty;
    return _verdict(lost => 'the old primary had written from '
            . position_text($end)
            . ' to at least '
            . position_text($seen->{binlog}))
        if $seen->{binlog} && $end && $seen->{binlog}{file} eq $end->{file} && !reaches($end, $seen->{binlog});
    return _verdict(unknown => 'nothing is known to be missing after '
            . position_text($end)
            . ', but '
            . _doubt($record, $stopped));
}

sub _doubt ($record, $stopped) {
    my $tail = $record->{tail};
    return q{the old primary's binlog could not be read}                             if !$tail;
    return "the old primary's binlog could not be read to its end: $tail->{problem}" if $tail->{problem};
    return 'the old primary may have gone on writing'                                if !$stopped;
    return q{a reboot may have cut the old primary's binlog short};
}

sub _verdict ($name, $reason) { return { name => $name, reason => $reason } }

1;
