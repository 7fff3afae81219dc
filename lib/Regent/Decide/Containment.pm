package Regent::Decide::Containment;

use v5.26;
use warnings;
use experimental 'signatures';

# Has one server everything that another has? Whoever needs to know asks here.
#
# A holding is what a server has of a primary's transactions:
#   flavor, gtids   its GTIDs
#   complete        they name all that it has
#   covers          MariaDB: GTIDs that stand for everything before them in their domains
#   position        its place in the primary's binlog
#   placed          that place is up to date
#   sizes           for the primary itself: the length of each of its binlog files
#   history         which history of that binlog it belongs to. After a reset or a restore, the same positions and
#                   GTIDs stand for other transactions

use Exporter 'import';
use List::Util 'any';
use Regent::Position 'gtids';
use Regent::Position::File qw(file_number furthest position_text reaches);

our @EXPORT_OK =
    qw(containment contains holding_of applied_by mark_of reaches_mark has_gtids progress_of outdated_histories past_the_cut);

sub has_gtids ($row) { return ($row->{flavor} // '') eq 'mariadb' || ($row->{gtid_mode} // '') eq 'ON' }

# What a replica has received counts as much as what it has applied: both end up applied.
sub progress_of ($row) { return furthest($row->{channel}->@{qw(received executed)}) }

# For a server that does not follow the primary, only its GTIDs can tell.
sub holding_of ($row, $primary_id, %more) {
    my $channel = $row->{channel} // {};
    my %holding =
        (flavor => $row->{flavor}, gtids => join ',', grep { length } $row->{gtids}, $channel->{gtid_received});
    return { %holding, complete => has_gtids($row), %more } if ($channel->{source} // '') ne $primary_id;

    my $is_all_named = length $channel->{gtid_received} || reaches($channel->@{qw(executed received)});
    return {
        %holding,
        complete => $channel->{by_gtid} && $is_all_named,
        position => progress_of($row),
        placed   => !$channel->{by_gtid} || $channel->{source_id} && progress_of($row),
        %more
    };
}

# The same, without what it has only received.
sub applied_by ($row, $primary_id) {
    my $channel =
        $row->{channel} && { $row->{channel}->%*, gtid_received => '', received => $row->{channel}{executed} };
    return holding_of({ %$row, channel => $channel }, $primary_id);
}

# Gives { answer => yes, no or unknown, missing }. With $primary, a row, only that server's transactions count, so
# that errant ones and those of other channels do not.
sub containment ($have, $wanted, $primary = undef) {
    return _no('transactions from another history of the binlog')
        if ($have->{history} // '') ne ($wanted->{history} // '');
    return _by_position($have, $wanted) if $have->{placed} && $wanted->{placed};

    my $has_positions = ($have->{position} || $have->{sizes}) && $wanted->{position};
    if ($have->{flavor} && $have->{flavor} eq ($wanted->{flavor} // '') && ($have->{complete} || !$has_positions)) {
        my $lacking = _lacking($have, $wanted, $primary);
        return _no($lacking->text) if !$lacking->is_empty;
        return { answer => 'yes' } if $wanted->{complete};
    }
    return $has_positions ? _by_position($have, $wanted) : { answer => 'unknown' };
}

sub contains (@question) { return containment(@question)->{answer} eq 'yes' }

# A point in a primary's history, to be stored.
sub mark_of ($row) { return { position => $row->{binlog}, has_gtids($row) ? $row->%{qw(flavor gtids)} : () } }

# Either measure will do: a restart makes a position lag, and a server that was seeded by position lacks old GTIDs.
sub reaches_mark ($holding, $mark, $primary) {
    return 1 if !$mark->{position} || contains({ $holding->%{'position'} }, { $mark->%{'position'} });
    return $mark->{flavor}
        && contains({ $holding->%{qw(flavor gtids)} }, { $mark->%{qw(flavor gtids)}, complete => 1 }, $primary);
}

# A birth is { id, file, time }: when that binlog file was begun, according to that server's copy of it. Within one
# history, no file was begun after one with the same or a higher number. Gives the ids that belong to an earlier one.
sub outdated_histories (@births) {
    my $is_outdated = sub ($birth) {
        any { $_->{time} > $birth->{time} && file_number($_->{file}) <= file_number($birth->{file}) } @births;
    };
    return map { $_->{id} // () } grep { $is_outdated->($_) } @births;
}

# A binlog that came back shorter goes on in a new file, and the replicas that were behind follow it there: they show a
# later position than those which have what was cut off. $sizes are its files' lengths. Gives the former, as rows.
sub past_the_cut ($sizes, @replicas) {
    my @placed  = grep { progress_of($_) } @replicas;
    my @cut     = grep { $_->{pos} > ($sizes->{ $_->{file} } // $_->{pos}) } map { progress_of($_) } @placed;
    my $is_past = sub ($place) {
        any { file_number($_->{file}) < file_number($place->{file}) } @cut;
    };
    return grep { $is_past->(progress_of($_)) } @placed;
}

sub _lacking ($have, $wanted, $primary) {
    my $own     = gtids($have, $have->{gtids});
    my $lacking = gtids($have, $wanted->{gtids})->minus($own);
    $lacking = $lacking->beyond(gtids($have, $have->{covers})) if $have->{covers};
    return $lacking if !$primary || $lacking->is_empty;

    # What the primary had from its predecessors can be missed only by a server that replicates by GTID.
    my $written = $lacking->written_by($primary);
    return $written if !$have->{by_gtid};
    my $passed_on = $lacking->minus($lacking->minus(gtids($have, $primary->{gtids})));
    $passed_on = $passed_on->beyond($own) if $have->{flavor} eq 'mariadb';
    return gtids($have, $written->text, $passed_on->text);
}

sub _by_position ($have, $wanted) {
    my $place = $wanted->{position} // return { answer => 'unknown' };
    my $size  = ($have->{sizes} // {})->{ $place->{file} };
    my $is_in = defined $size ? $place->{pos} <= $size : reaches($have->{position}, $place);
    return $is_in ? { answer => 'yes' } : _no('transactions up to ' . position_text($place));
}

sub _no ($missing) { return { answer => 'no', missing => $missing } }

1;
