package Regent::Decide::Versions;

use v5.26;
use warnings;
use experimental 'signatures';

# What a promotion risks among servers of different versions.

use Exporter 'import';
use Regent::Decide::Topology qw(known row_of);

our @EXPORT_OK = qw(series_of version_warnings);

sub series_of ($row) { return int $row->{release} / 100 }

# @rows are those that would follow the winner. The last step of a rolling upgrade needs this, so it is no refusal.
sub version_warnings ($snapshot, $winner_id, @rows) {
    my $winner = row_of($snapshot, $winner_id // return);
    return map { _warning($_, $winner) } grep { _is_older(known($_), $winner) } @rows;
}

sub _is_older ($row, $winner) {
    return $row->{release} && $row->{flavor} eq $winner->{flavor} && series_of($row) < series_of($winner);
}

sub _warning ($row, $winner) {
    my $version = known($row)->{version};
    return {
        code   => 'older_follows_newer',
        server => $row->{id},
        text   => "$row->{id} runs $version, and would follow $winner->{id}, which runs $winner->{version}."
            . ' Its replication may stop at a statement, collation or event that it does not know',
        remedy => "Upgrade $row->{id} as soon as it is a replica.",
    };
}

1;
