package Regent::Node::Binlog::History;

use v5.26;
use warnings;
use experimental 'signatures';

# Questions about a server's binlog as a whole. %args: directories, server_id, and `file`, the name of any of its files.

use List::Util 'uniq';
use Regent::Node::Binlog::Event qw(HEADER MARIA_GTID);
use Regent::Node::Binlog::File;
use Regent::Node::Binlog::SourceLog;
use Regent::Node::Binlog::Transactions;
use Regent::Position 'gtids';
use Regent::Position::File qw(file_number position);
use Regent::Util::Error 'fail';

use constant { MYSQL_GTID => 33, PREVIOUS_GTIDS => 35, GTID_LIST => 163 };

# When the newest file was begun, and each of `files`.
sub births (%args) {
    my ($directory, @names) = _files(%args);
    my %exists = map { $_ => 1 } @names;
    my @births;
    for my $name (grep { $exists{$_} } uniq $names[0], $args{files}->@*) {
        my $file  = Regent::Node::Binlog::File->new("$directory/$name");
        my $first = $file->first_event // next;
        push @births, { file => $name, time => unpack 'V', $file->contents($first) };
    }
    return { births => \@births };
}

# Where the first transaction starts that is not among `gtids`, or else where the binlog ends.
sub place_of (%args) {
    my ($directory, @names) = _files(%args);
    my $applied = gtids(\%args, $args{gtids});
    my $has     = sub ($text) {
        my $wanted = gtids(\%args, $text // return 0);
        return $args{flavor} eq 'mariadb' ? $wanted->beyond($applied)->is_empty : $applied->contains($wanted);
    };
    for my $name (@names) {
        next if !$has->(scalar _gtids_before(Regent::Node::Binlog::File->new("$directory/$name")));
        my $start  = position($name, 4);
        my $events = Regent::Node::Binlog::SourceLog->new(directories => [$directory], from => $start);
        my $reader = Regent::Node::Binlog::Transactions->new($events, $start);
        while (my $transaction = $reader->next_transaction) {
            return { position => $transaction->{start} } if !$has->(scalar _gtid_of($transaction));
        }
        return { position => $reader->reached };
    }
    return fail(gap => "the binlog in $directory does not reach back to what the replica has");
}

# The directory, and the names in it, newest first.
sub _files (%args) {
    my $base = $args{file} =~ s/\d+\z//r;
    for my $directory ($args{directories}->@*) {
        opendir my $listing, $directory or next;
        my @names = sort { file_number($b) <=> file_number($a) } grep { /\A\Q$base\E\d+\z/ } readdir $listing;
        my $first = @names && Regent::Node::Binlog::File->new("$directory/$names[0]")->first_event;
        return ($directory, @names) if $first && $first->{server_id} == $args{server_id};
    }
    return fail(unreadable => "no binlog $base* of server id $args{server_id} in " . join ', ', $args{directories}->@*);
}

# The second event of a file lists all that was logged before it. MySQL's form for tagged GTIDs is not read.
sub _gtids_before ($file) {
    my $first = $file->first_event                                   // return;
    my $event = $file->event_at($first->{offset} + $first->{length}) // return;
    return if !$file->is_whole($event);
    my $body = substr $file->contents($event), HEADER;
    if ($event->{type} == GTID_LIST) {
        my $count = unpack('V', $body) & 0x0fffffff;
        return join ',', map { join '-', unpack 'V V Q<', substr $body, 4 + 16 * $_, 16 } 0 .. $count - 1;
    }
    return if $event->{type} != PREVIOUS_GTIDS;
    my ($origins, $rest) = unpack 'Q< a*', $body;
    return if $origins >> 56;
    my @members;
    for (1 .. $origins) {
        (my $uuid, my $ranges, $rest) = unpack 'a16 Q< a*', $rest;
        my @bounds = unpack 'Q<*', substr $rest, 0, 16 * $ranges, '';
        push @members, join ':', _uuid($uuid),
            map { $bounds[2 * $_] . '-' . ($bounds[2 * $_ + 1] - 1) } 0 .. $ranges - 1;
    }
    return join ',', @members;
}

# One that cannot be read counts as missing, which is safe: MySQL skips a transaction that it has.
sub _gtid_of ($transaction) {
    my ($file, $offset) = $transaction->{extents}[0]->@*;
    my $event = $file->contents($file->event_at($offset));
    my ($type, $server_id) = unpack 'x4 C V', $event;
    if ($type == MARIA_GTID) {
        my ($sequence, $domain) = unpack 'x19 Q< V', $event;
        return "$domain-$server_id-$sequence";
    }
    return if $type != MYSQL_GTID;
    my ($uuid, $number) = unpack 'x20 a16 Q<', $event;
    return _uuid($uuid) . ":$number";
}

sub _uuid ($bytes) { return join '-', unpack 'H8 H4 H4 H4 H12', $bytes }

1;
