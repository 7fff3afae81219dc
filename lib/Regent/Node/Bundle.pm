package Regent::Node::Bundle;

use v5.26;
use warnings;
use experimental 'signatures';

# The node helper as one Perl program, for a host on which nothing is installed.

use File::Basename 'dirname';
use File::Spec;
use Regent::Node::System 'slurp';

my $LIBRARY = File::Spec->rel2abs(dirname(__FILE__) . '/../..');

# Reads the program's length, then the program, and leaves the rest of the input to it.
use constant LOADER => 'binmode STDIN; read STDIN, $p, scalar <STDIN>; eval $p; die $@ if $@';

# Core modules that Debian's perl-base lacks, and what the helper says instead.
my %INSTEAD = (
    q{use experimental 'signatures';} => q{use feature 'signatures'; no warnings 'experimental::signatures';},
    'use Time::HiRes'                 => 'use Regent::Node::Clock',
);

sub library () { return $LIBRARY }

sub program () {
    state $program = do {
        my (%source, @wanted);
        @wanted = ('Regent/Node/Helper.pm');
        while (my $file = shift @wanted) {
            next if $source{$file};
            $source{$file} = _source_of($file);
            push @wanted, map { s{::}{/}gr . '.pm' } $source{$file} =~ /^use (Regent::[\w:]+)/mg;
        }
        my $files = join ',', map { "'$_' => '" . $source{$_} =~ s/([\\'])/\\$1/gr . q{'} } sort keys %source;
        <<"PERL";
\$0 = 'regent-helper';
undef \$p;
my %source = ($files);
unshift \@INC, sub { my \$text = delete \$source{\$_[1]} // return; \\\$text };
require Regent::Node::Helper;
Regent::Node::Helper->serve;
PERL
    };
    return $program;
}

sub _source_of ($file) {
    my $source = slurp("$LIBRARY/$file") // die "cannot read $LIBRARY/$file: $!\n";
    $source =~ s/^\Q$_\E/$INSTEAD{$_}/m for keys %INSTEAD;
    return $source;
}

1;
