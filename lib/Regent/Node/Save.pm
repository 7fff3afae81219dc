package Regent::Node::Save;

use v5.26;
use warnings;
use experimental 'signatures';

# Saves the whole transactions of a binlog or relay log, from a position on, into one file.

use Fcntl qw(O_CREAT O_EXCL O_WRONLY);
use File::Basename 'basename';
use List::Util 'first';
use Regent::Node::Binlog::Extract;
use Regent::Node::Binlog::RelayFiles;
use Regent::Node::Binlog::RelayLog;
use Regent::Node::Binlog::SourceLog;
use Regent::Node::Binlog::Transactions;
use Regent::Position::File 'position';
use Regent::Util::Error 'fail';

# %args: directories, from, output, relay (the position is in a relay log). Returns the extract's summary.
sub save (%args) {
    my $extract = Regent::Node::Binlog::Extract->new($args{relay} ? _relay_reader(%args) : _binlog_reader(%args));
    sysopen my $file, $args{output}, O_WRONLY | O_CREAT | O_EXCL, oct 600
        or fail(usage => "cannot create $args{output}: $!. Name a file that does not exist yet");
    my ($bytes, $summary);
    until ($summary) {
        ($bytes, $summary) = $extract->next_piece;
        print {$file} $bytes or fail(store => "cannot write $args{output}: $!");
    }
    close $file or fail(store => "cannot write $args{output}: $!");
    unlink $args{output} if !$summary->{transactions};
    return $summary;
}

sub _binlog_reader (%args) {
    my $from = position(basename($args{from}{file}), $args{from}{pos});
    return Regent::Node::Binlog::Transactions->new(Regent::Node::Binlog::SourceLog->new(%args), $from);
}

sub _relay_reader (%args) {
    my $name      = basename $args{from}{file};
    my $directory = (first { -e "$_/$name" } $args{directories}->@*)
        // fail(unreadable => "no relay log $name in @{$args{directories}}");
    my $relay =
        Regent::Node::Binlog::RelayFiles->new(directory => $directory, applier => position($name, $args{from}{pos}));
    my $start = $relay->applier_start;
    $start->{log} //= 'unknown.000000';
    return Regent::Node::Binlog::Transactions->new(
        Regent::Node::Binlog::RelayLog->new($relay->files, $start),
        position($start->{log}, 4),
        allow_gaps => 1
    );
}

1;
