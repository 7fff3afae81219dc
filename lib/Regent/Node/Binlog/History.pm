package Regent::Node::Binlog::History;

use v5.26;
use warnings;
use experimental 'signatures';

# Questions about a server's binlog as a whole. %args: directories, server_id, and `file`, the name of any of its files.

use List::Util 'uniq';
use Regent::Node::Binlog::File;
use Regent::Node::Binlog::Gtid qw(gtid_of gtids_listed_in);
use Regent::Node::Binlog::SourceLog;
use Regent::Node::Binlog::Transactions;
use Regent::Position 'gtids';
use Regent::Position::File qw(file_number position);
use Regent::Util::Error 'fail';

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

# Where the first transaction starts that is not among `gtids`, or else where the binlog ends. On MariaDB, `covers`
# stand for all before them in their domains; unless they are given, `gtids` do.
sub place_of (%args) {
    my ($directory, @names) = _files(%args);
    my $applied = gtids(\%args, $args{gtids});
    my $covers  = gtids(\%args, $args{covers} // $args{gtids});
    my $has     = sub ($text) {
        my $lacking = gtids(\%args, $text // return 0)->minus($applied);
        return ($args{flavor} eq 'mariadb' ? $lacking->beyond($covers) : $lacking)->is_empty;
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

sub _gtids_before ($file) {
    my $first = $file->first_event                                   // return;
    my $event = $file->event_at($first->{offset} + $first->{length}) // return;
    return $file->is_whole($event) ? gtids_listed_in($file->contents($event)) : undef;
}

sub _gtid_of ($transaction) {
    my ($file, $offset) = $transaction->{extents}[0]->@*;
    return gtid_of($file->contents($file->event_at($offset)));
}

1;
